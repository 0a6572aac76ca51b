import os

from tests.support.programs import customs
from tests.support.stack import Stack


def test_a_scan_reuses_its_compiled_patterns_and_replaces_damaged_ones(tmp_path):
    def scan():
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CUSTOMS_PATTERN_CACHE": ""}
        assert (
            "email.address" in customs("scan", stdin="ana@example.com", cwd=tmp_path, env=environment).stdout
        )
        (kept,) = tmp_path.glob("customs/patterns/*")
        return kept, kept.stat().st_mtime_ns

    kept, written = scan()
    assert scan() == (kept, written)
    damaged = kept.read_bytes()[:-100] + bytes(range(100))
    kept.write_bytes(damaged)
    assert scan()[0].read_bytes() != damaged


def test_the_gateway_keeps_its_patterns_only_in_a_folder_that_is_named(tmp_path):
    stack, usual, named = Stack(tmp_path), tmp_path / "usual", tmp_path / "named"
    for folder in ("", str(named)):
        with stack.running(
            "gateway", env=os.environ | {"XDG_CACHE_HOME": str(usual), "CUSTOMS_PATTERN_CACHE": folder}
        ):
            assert (usual.exists(), named.exists()) == (False, bool(folder))
