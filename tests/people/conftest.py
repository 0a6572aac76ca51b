"""Two replicas on one PostgreSQL, the company's issuer, and a third party with its own OAuth."""

import contextlib
import itertools

import pytest

from tests.people.company import Company
from tests.support.provider import Browser

_people = itertools.count()


@pytest.fixture(scope="package")
def _company(postgres, tmp_path_factory):
    with Company(tmp_path_factory.mktemp("company"), postgres).running() as company:
        yield company


@pytest.fixture
def company(_company):
    _company.third_party.reset()
    _company.upstream.received, _company.upstream.answers = [], {}
    return _company


@pytest.fixture
def newcomer(company):
    """Makes a person whom nobody has seen, with their browser."""
    with contextlib.ExitStack() as browsers:

        def make(group=""):
            name = f"person-{next(_people)}"
            return company.person(name, browsers.enter_context(Browser(f"{name}+{group}" if group else name)))

        yield make


@pytest.fixture
def ana(newcomer):
    return newcomer()
