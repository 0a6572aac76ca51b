import pytest

from tests.support.postgres import Postgres


@pytest.fixture(scope="session", autouse=True)
def pattern_cache(tmp_path_factory):
    """The tests start hundreds of processes, and each would spend a second compiling the same patterns."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUSTOMS_PATTERN_CACHE", str(tmp_path_factory.mktemp("patterns")))
        yield


@pytest.fixture(scope="session")
def postgres():
    with Postgres().running() as server:
        yield server
