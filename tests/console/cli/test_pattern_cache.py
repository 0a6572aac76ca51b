import os

from tests.support.programs import customs


def test_a_scan_reuses_its_compiled_patterns_and_replaces_damaged_ones(tmp_path):
    def scan():
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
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
