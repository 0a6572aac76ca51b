import pytest

from processors.evidence import derived, stored
from tests.support.trail import open_trail


@pytest.fixture
def trail(tmp_path):
    with open_trail(tmp_path) as trail:
        yield trail


@pytest.fixture(autouse=True)
def nothing_to_wait_for(monkeypatch):
    """Verification pauses for writers that these tests do not have."""
    monkeypatch.setattr(derived, "SECOND_LOOKS", (0,))
    monkeypatch.setattr(stored, "SIGNING_SECONDS", 0)
