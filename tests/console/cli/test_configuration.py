"""The configuration as people really write it."""

import pytest

from gateway.policy.snapshot import policy_text
from infra.config_file import load_config
from schemas.errors import ConfigError
from tests.support.programs import customs

CLEAN = """\
development_tokens: true
routes:
  crm:
    upstream: http://127.0.0.1:9000/mcp
    agents:
      bot:
        tools: ["search_*", "no"]
        results: {email: pass}
"""


def write(tmp_path, text):
    path = tmp_path / "my déjà vu" / "customs.yaml"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("email: pass", "Email: PASS"),
        CLEAN.replace('"no"', "no"),
        CLEAN.replace("true", "True"),
        CLEAN.replace("9000", "${PORT}"),
    ],
)
def test_other_spellings_give_the_clean_files_policy(tmp_path, monkeypatch, text):
    monkeypatch.setenv("PORT", "9000")
    assert policy_text(load_config(write(tmp_path, text))) == policy_text(load_config(write(tmp_path, CLEAN)))
    assert load_config(write(tmp_path, text)).data_dir == tmp_path / "my déjà vu" / ".customs"


TRIFECTA = (
    CLEAN
    + "    tools:\n      search_db: {labels: [private]}\n"
    + "      search_w*: {labels: [untrusted]}\n      no: {labels: [outbound]}\n"
)
SECOND_ROUTE = "  hr: {upstream: 'http://127.0.0.1/mcp', audiences: ['http://127.0.0.1:8080/crm/mcp']}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CLEAN.replace("tools", "tool"),
            ":7: routes.crm.agents.bot.tool: .*(did you mean tools|indentation)",
        ),
        (CLEAN.replace("routes", "Routes"), ":2: Routes: unknown key; did you mean routes?"),
        (CLEAN.replace("email", "emails"), ":8: .*results.emails: unknown class; did you mean email?"),
        (CLEAN.replace("pass", "allow"), ":8: .*'pass', 'redact'"),
        (CLEAN.replace('"search_*"', "!refund "), ":7: .*put quotes round an exclusion"),
        (CLEAN.replace('"search_*"', '"*", "! refund"'), ":7: .*straight after the !"),
        (CLEAN.replace("    agents:\n", '    agents:\n      "!evil": {}\n'), "only within a grant"),
        (CLEAN + 'machines: {"ci-*": {answers_to: ana}}\n', "list each machine"),
        (CLEAN.replace('"search_*"', "*"), ":7: .*put quotes round a glob"),
        (CLEAN.replace('"no"', "2027-01-02"), ":7: .*only names, as text"),
        (CLEAN.replace('["search_*", "no"]', "search_*"), ":7: .*must be a list"),
        (CLEAN.replace("      bot", "\tbot"), ":6: .*not tabs"),
        (CLEAN + "        tools: ['*']\n", ':9: found duplicate key "tools"$'),
        (CLEAN.replace("9000", "${UNSET}"), ":4: routes.crm.upstream: .*UNSET is not set"),
        (CLEAN.replace("http://", "http://me:hunter2@"), "set `credential` instead$"),
        (CLEAN + "issuers: [{issuer: 'http://id.example.com'}]", "must use https"),
        (CLEAN + "listen: 8080", "HOST:PORT"),
        (CLEAN + SECOND_ROUTE, "routes.hr.audiences: .*also an audience of route crm"),
        (TRIFECTA + "kafka: {bootstrap: 'k:1'}", ":6: .*contained agents need `state.url`"),
        (CLEAN.encode("utf-16"), "is not UTF-8"),
        ("- a", "must be a mapping"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_mistake_names_the_file_the_key_and_the_fix(tmp_path, text, message):
    with pytest.raises(ConfigError, match=f"customs.yaml.*{message}"):
        load_config(write(tmp_path, text))


def test_an_agent_with_the_trifecta_is_contained_unless_it_has_a_waiver(tmp_path):
    printed = customs("check", "-c", write(tmp_path, TRIFECTA)).stdout
    assert "bot is contained: its tools are private (crm/search_db), untrusted (crm/search_w*)," in printed
    assert "no `destinations`, so none is known: no" in printed
    waived = TRIFECTA.replace("      bot:\n", "      bot:\n        trifecta_waiver: Reviewed.\n")
    assert "contained" not in customs("check", "-c", write(tmp_path, waived)).stdout


def test_check_lists_unlabelled_tools_and_exits_2_on_a_mistake(tmp_path):
    assert "no trifecta labels: no, search_*" in customs("check", "-c", write(tmp_path, CLEAN)).stdout
    broken = CLEAN + "issuers: [{issuer: 'https://id.example.com', jwks_file: customs.yaml}]"
    failed = customs("check", "-c", write(tmp_path, broken), code=2)
    assert "not a JSON key set" in failed.stderr and "Traceback" not in failed.stderr


def test_what_a_server_is_given_stays_as_it_was_written(tmp_path):
    text = """routes:
      a: {upstream: {command: [uvx, --python, 3.10], env: {MODE: 0755, KEY: "${file:key}"}}}
      b: {upstream: "http://127.0.0.1/", headers: {X-Version: 1.20}}
    """
    path = write(tmp_path, text)
    (path.parent / "key").write_bytes(b"two words \r\n  \r\n")
    a, b = load_config(path).routes.values()
    assert a.upstream.command[2] == "3.10" and a.upstream.env == {"MODE": "0755", "KEY": "two words "}
    assert b.headers == {"X-Version": "1.20"}


def test_a_case_for_an_unknown_route_is_named_by_its_line(tmp_path):
    path = write(tmp_path, CLEAN)
    (path.parent / "cases.yaml").write_text("cases:\n  - {route: CRM, tool: t, expect: pass}\n")
    said = customs("policy", "test", "cases.yaml", cwd=path.parent, code=2).stderr
    assert "cases.yaml:2: there is no route CRM" in said
