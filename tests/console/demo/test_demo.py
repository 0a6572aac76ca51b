from tests.support.programs import customs


def test_the_demo_tells_its_story_verifies_it_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "schemas.py").write_text("raise SystemExit('a file of the user shadowed one of ours')")
    story, _, evidence = customs("demo", "--once", cwd=tmp_path).stdout.partition("The audit trail")
    for line in (
        "shipped",
        "SEALED:credit_card",
        "SEALED:injection",
        "class secret",
        "API_KEY=[CUSTOMS-SEALED:secret:",
        "Saved .env. Changed lines: LOG_LEVEL=debug\n",
        "our auditor, audit@lind-partners.example.",
        "has read untrusted content from desk/read_feedback",
        "HTTP 403",
        "HTTP 400",
    ):
        assert line in story
    assert evidence.count(" block ") >= 4 and "OK: verified" in evidence and "chat scripted-model" in evidence
    assert [path.name for path in tmp_path.iterdir()] == ["schemas.py"]
