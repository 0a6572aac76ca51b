import json

import pytest

from detectors import Scanner, splice


@pytest.fixture(scope="session")
def scanner():
    return Scanner()


@pytest.fixture
def found(scanner):
    """The class and exact text of each finding."""
    return lambda text, kind="result": [(f.cls, text[f.start : f.end]) for f in scanner.scan_text(text, kind)]


@pytest.fixture
def masked(scanner):
    """A JSON value, or its bytes, with every finding replaced, and parsed again."""

    def mask(value, kind="result", by=scanner):
        raw = value if isinstance(value, bytes) else json.dumps(value).encode()
        return json.loads(splice(raw, by.scan_json(raw, kind)))

    return mask
