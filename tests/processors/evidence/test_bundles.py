"""Our verifier and an independent one judge bundles alike."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from hypothesis import given, settings
from hypothesis import strategies as st

from console.cli.audit.prove import verify
from processors.evidence import reading
from processors.evidence.bundles import verify_bundle
from schemas.chain import DAY_US, Trust, public_keys
from tests.processors.evidence import independent_verifier

FOLDER = Path(__file__).parent / "bundles"
PEM = (FOLDER / "keys.pub").read_text()
KEYS = [
    load_pem_public_key(block.encode()) for block in re.findall(r"(?s)-----BEGIN.*?END PUBLIC KEY-----", PEM)
]
NAMES = sorted(path.stem for path in FOLDER.glob("*.jsonl") if path.stem != "later-checkpoints")
REFUSED = (AssertionError, InvalidSignature, ValueError)


def lines(name):
    return (FOLDER / f"{name}.jsonl").read_bytes().splitlines(keepends=True)


def run(bundle, *options, key=FOLDER / "keys.pub"):
    return CliRunner().invoke(
        verify, [str(bundle), "--key", str(key), "-c", "absent.yaml", *map(str, options)]
    )


def shown(bundle):
    return [json.loads(fields["record"]) for fields in map(json.loads, bundle) if "record" in fields]


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("good")])
def test_good_bundles_verify(name):
    report = verify_bundle(lines(name), Trust(KEYS))
    assert report.damage == []
    assert report.records == len(shown(lines(name))) > 0
    assert report.complete_to == independent_verifier.verify(lines(name), KEYS)


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("good")])
def test_damaged_bundles_are_named_for_their_damage(name):
    done = run(FOLDER / f"{name}.jsonl")
    assert done.exit_code == 1
    assert done.stdout.startswith(f"FAILED: {name.partition('.')[0].replace('-', ' ')}: ")
    with pytest.raises(REFUSED):
        independent_verifier.verify(lines(name), KEYS)


def test_the_independent_verifier_is_independent():
    imported = re.findall(r"(?m)^\s*(?:from|import) (\w+)", Path(independent_verifier.__file__).read_text())
    assert imported == ["base64", "json", "time", "hashlib"]


def test_an_auditors_later_checkpoint_exposes_an_older_bundle():
    done = run(FOLDER / "good.jsonl", "--checkpoint", FOLDER / "later-checkpoints.jsonl")
    assert (done.exit_code, done.stdout[:16]) == (1, "FAILED: cut tail")
    with pytest.raises(REFUSED):
        independent_verifier.verify(lines("good"), KEYS, lines("later-checkpoints"))
    done = run(FOLDER / "good-range.jsonl", "--checkpoint", FOLDER / "later-checkpoints.jsonl")
    assert done.exit_code == 0
    assert "not checked" in done.stdout


def test_the_verdict_says_what_was_proven():
    assert "complete up to 20" in run(FOLDER / "good.jsonl").stdout
    assert "inclusion, not completeness" in run(FOLDER / "good-person.jsonl").stdout
    assert json.loads(run(FOLDER / "edited-body.jsonl", "--json").stdout)["damage"][0]["seq"] == 4


def test_files_that_windows_saved_verify_alike(tmp_path):
    for name in ("good.jsonl", "keys.pub"):
        text = (FOLDER / name).read_bytes()
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b"\r\n")
    assert run(tmp_path / "good.jsonl", key=tmp_path / "keys.pub").stdout == run(FOLDER / "good.jsonl").stdout


GOOD = lines("good")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.data())
def test_no_change_to_a_bundle_both_verifies_and_changes_what_it_shows(data):
    bundle, index = list(GOOD), data.draw(st.integers(0, len(GOOD) - 1))
    match data.draw(st.sampled_from(["byte", "drop", "repeat", "move", "cut"])):
        case "byte":
            at = data.draw(st.integers(0, len(bundle[index]) - 2))
            bundle[index] = bundle[index][:at] + data.draw(st.binary(max_size=1)) + bundle[index][at + 1 :]
        case "drop":
            del bundle[index]
        case "repeat":
            bundle.insert(data.draw(st.integers(0, len(GOOD))), bundle[index])
        case "move":
            bundle.insert(data.draw(st.integers(0, len(GOOD))), bundle.pop(index))
        case "cut":
            del bundle[index:]

    def contents(bundle):
        return [
            (each["seq"], each["record"], each.get("body"))
            for each in map(json.loads, bundle)
            if "record" in each
        ]

    assert verify_bundle(bundle, Trust(KEYS)).damage or contents(bundle) == contents(GOOD)


def test_todays_exports_hold_what_was_asked_for_and_satisfy_both_verifiers(trail, monkeypatch):
    monkeypatch.setattr(reading, "WINDOW_RECORDS", 5)
    days = []
    for day in range(4):
        trail.behind = (10 - day) * DAY_US
        days.append(trail.now())
        early = trail.events("bob", target=f"{day} early")
        trail.behind -= DAY_US // 2
        trail.append(*early, *trail.events("ada" if day % 3 == 0 else "eve", target=f"{day} late"))
        if day == 2:
            trail.calls(1, "bob", source="b", target="2 other")
    everything = sorted({record["target"] for record in shown(trail.export())})
    quarter = DAY_US // 4
    for asked, targets in [
        ({}, everything),
        ({"since": days[1] + quarter}, everything[3:]),
        ({"until": days[1] + quarter}, everything[:3]),
        ({"since": days[1] - quarter, "until": days[2] + quarter}, ["1 early", "1 late", "2 early"]),
        ({"since": days[3] + DAY_US}, []),
        ({"until": days[0] - DAY_US}, []),
        ({"person": "ada"}, ["0 late", "3 late"]),
        ({"person": "ada", "since": days[1]}, ["3 late"]),
    ]:
        bundle = trail.export(**asked)
        assert sorted(record["target"] for record in shown(bundle)) == sorted(2 * targets), asked
        report = verify_bundle(bundle, trail.trust, trail.kept())
        assert report.damage == [], asked
        keys, kept = public_keys(trail.keys.ring("checkpoint")), [each.signed for each in trail.kept()]
        assert report.complete_to == independent_verifier.verify(bundle, keys, kept)
        if "person" in asked:
            assert not re.search(rb'"(bob|eve)\\', b"".join(bundle))
