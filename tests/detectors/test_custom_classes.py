import json

import pytest
from pydantic import ValidationError

from detectors import Scanner, marker
from schemas.config.detection import CustomClass

STAFF = marker("staff")


@pytest.fixture(scope="module")
def own():
    staff = CustomClass(
        patterns=[r"\bEMP-\d{4}\b", r"^9\d{5}$", r"\b77\d{3}\b", r"note: .*"],
        words=["Blue Heron", "Café Noir", "c++"],
        fields=["badge_id"],
    )
    return Scanner({"staff": staff})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("a\nEMP-1234, TEMP-1234", f"a\n{STAFF}, TEMP-1234"),
        (["912345", "x 912345"], [STAFF, "x 912345"]),
        ({"n": [77123, 1]}, {"n": [STAFF, 1]}),
        (["note: private", "kept"], [STAFF, "kept"]),
        ("BLUE\nheron, blue herons, CAFÉ NOIR, c++", f"{STAFF}, blue herons, {STAFF}, {STAFF}"),
        (
            {"badgeId": 7, "Badge ID": ["a", "b"], "id": 7},
            {"badgeId": STAFF, "Badge ID": [STAFF, STAFF], "id": 7},
        ),
        ("floor,badge_id\n2,x7", f"floor,badge_id\n2,{STAFF}"),
        ("x" * 4090 + " EMP-1234", "x" * 4090 + f" {STAFF}"),
        ("x" * 4087 + " EMP-12345", "x" * 4087 + " EMP-12345"),
    ],
)
def test_patterns_words_and_fields(masked, own, value, expected):
    assert masked(value, by=own) == expected
    assert json.loads(masked(json.dumps([value]), by=own)) == [expected]


def test_each_finding_names_its_rule(own):
    found = own.scan_text('EMP-1234 blue heron {"badge_id": "x"}')
    assert [f.rule for f in found] == ["staff.pattern", "staff.word", "staff.field"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"patterns": [r"(a)\1"]}, "no lookaround or backreferences"),
        ({"patterns": ["("]}, "is not an RE2 pattern"),
        ({"patterns": ["a*"]}, "matches empty text"),
        ({"words": [" "]}, "at least 1 character"),
        ({"fields": ["--"]}, "a letter or a digit"),
        ({}, "at least one of"),
    ],
)
def test_a_class_that_cannot_work_is_refused(settings, cause):
    with pytest.raises(ValidationError, match=cause):
        CustomClass(**settings)
