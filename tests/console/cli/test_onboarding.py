"""add, import and client."""

import json
import os
import subprocess
import sys
import tomllib

import jwt
import pytest
from aiohttp import web

from console.services.onboarding import yaml_text
from console.services.onboarding.secrets import Secrets
from detectors import Scanner
from infra.config_file import load_config, load_policy
from tests.support.programs import customs
from tests.support.upstream import Upstream, tool

KEY = "ghp_" + "Zx9Lq2" * 6


@pytest.fixture(scope="module")
def upstream():
    with Upstream([tool("get_order"), tool("delete_order")]).running() as upstream:
        yield upstream


@pytest.mark.parametrize(
    ("label", "text", "secret"),
    [
        ("GITHUB_PERSONAL_ACCESS_TOKEN", "short", "short"),
        ("Authorization", "Bearer opaque value", "opaque value"),
        ("--apiKey", "hunter22", "hunter22"),
        ("SETTING", KEY, KEY),
        ("", "--password=hunter22", "hunter22"),
        ("-e", "DB_PASS=hunter22", "hunter22"),
        ("--header", "X-Api-Key: hunter22", "hunter22"),
        ("DATABASE_URL", "postgres://app:hunter22@db/app", "hunter22"),
        ("url", "https://example.com/mcp?region=eu&api_key=hunter22&x=${X}", "hunter22"),
        ("url", "https://example.com/s/NzY0ZDk4MzQtYjE2Yi00/mcp", "NzY0ZDk4MzQtYjE2Yi00"),
        ("LOG_LEVEL", "warn", None),
        ("USE_AUTH", "true", None),
        ("API_KEY", "${API_KEY}", None),
        ("KEYBOARD", "dvorak", None),
        ("-y", "@modelcontextprotocol/server-filesystem@2026.8.31", None),
        ("GOOGLE_APPLICATION_CREDENTIALS", sys.executable, None),
    ],
)
def test_a_secret_and_nothing_else_becomes_a_reference(tmp_path, label, text, secret):
    secrets = Secrets(tmp_path, tmp_path, Scanner())
    hidden = secrets.hidden(label, text)
    assert list(secrets.files.values()) == [secret] * bool(secret)
    for path in secrets.files:
        hidden = hidden.replace(f"${{file:{path.name}}}", secret)
    assert hidden == text


@pytest.mark.parametrize(
    "before",
    [
        "",
        "{}",
        "routes:  # none yet\n",
        "routes: {}\nworkers: 2\n",
        '{"routes": {"old": {"upstream": "u"}}}',
        "# top\nroutes:\n    old:  # ours\n        upstream: u\n        # a tool\n\n# next\nworkers: 2",
    ],
)
def test_an_entry_is_added_to_any_layout_and_comments_stay(before):
    after = yaml_text.with_entry(before, "routes", "  new:\n    upstream: v  # why\n")
    assert yaml_text.find(after, "routes", "new", "upstream").value == "v"
    assert bool(yaml_text.find(after, "routes", "old", "upstream")) == ("old" in before)
    assert bool(yaml_text.find(after, "workers")) == ("workers" in before)
    assert all(line in after.split("\n") for line in before.split("\n") if "#" in line)


def test_add_keeps_the_file_and_gathers_the_routes(tmp_path, upstream):
    path = tmp_path / "customs.yaml"
    path.write_bytes(b"\xef\xbb\xbf# Ours\r\ndevelopment_tokens: true\r\n")
    customs("add", "crm", upstream.url, "--header", f"Authorization: Bearer {KEY}", cwd=tmp_path)
    path.write_bytes(path.read_bytes().replace(b'routes: ["crm"]', b"routes:\r\n      - crm  # first"))
    customs("add", "shop", upstream.url, "--allow", "delete_*", cwd=tmp_path)
    assert "already has crm" in customs("add", "crm", upstream.url, cwd=tmp_path, code=2).stderr
    assert "no program" in customs("add", "other", "--", "no-such-program", cwd=tmp_path, code=1).stdout
    written, config = path.read_bytes(), load_config(path)
    assert written.startswith(b"\xef\xbb\xbf# Ours\r\n") and written.count(b"\n") == written.count(b"\r\n")
    assert KEY.encode() not in written and upstream.received[0].headers["Authorization"] == f"Bearer {KEY}"
    assert config.endpoints["all"].routes == ["crm", "shop"]
    assert [len(route.grants[0].tools) for route in config.routes.values()] == [1, 2]

    url = "http://127.0.0.1:8080/all/mcp"
    printed = {
        name: customs("client", name, cwd=tmp_path).stdout for name in ("VS Code", "codex", "claude-desktop")
    }
    assert json.loads(printed["VS Code"])["servers"]["customs"]["url"] == url
    assert url in json.loads(printed["claude-desktop"])["mcpServers"]["customs"]["args"]
    bearer = tomllib.loads(printed["codex"])["mcp_servers"]["customs"]["http_headers"]["Authorization"]
    assert "accepted" in customs("token", "--route", "all", bearer, cwd=tmp_path).stdout


def test_import_reads_a_file_as_editors_save_it_and_one_bad_server_spoils_no_other(tmp_path, upstream):
    with Upstream().running() as guarded:
        guarded.answers["server/discover"] = lambda _: web.Response(status=401)
        (tmp_path / "mcp.json").write_text(f"""\ufeff{{
          // VS Code's own
          "servers": {{
            "My CRM": {{"url": "{upstream.url}?key={KEY}", "headers": {{"X-Tenant": "${{TENANT:-acme}}"}},}},
            "later": {{"url": "{upstream.url}", "headers": {{"X-Key": "${{input:crm-key}}"}}}}, /* unset */
            "personal": {{"type": "http", "url": "{guarded.url}"}},
            "off": {{"command": "node", "disabled": true}},
            "broken": {{"command": "node", "args": "index.js"}},
          }},
        }}""")
        said = customs("import", "mcp.json", cwd=tmp_path, code=1).stdout
    assert "Not added broken: args" in said and "set CRM_KEY before" in said
    text = (tmp_path / "customs.yaml").read_text()
    assert KEY not in text + said and '"acme"' in text and '{"type": "connect"}' in text
    assert (tmp_path / ".customs/secrets/My-CRM/url").stat().st_mode & 0o777 == 0o600
    checked = customs("check", cwd=tmp_path, env=os.environ | {"CRM_KEY": "k"}).stdout
    assert "routes My-CRM, later, personal" in checked
    customs("import", "mcp.json", cwd=tmp_path, code=1)
    assert (tmp_path / "customs.yaml").read_text() == text


def test_a_coding_agent_gets_every_tool_of_every_project_and_git_gets_no_key(tmp_path, upstream):
    crm, later = {"url": upstream.url}, {"url": upstream.url, "headers": {"X-Key": "${CRM_KEY}"}}
    projects = {"/srv/shop": {"mcpServers": {"crm": later}}, "/srv/blog": {"mcpServers": {"crm": crm}}}
    (tmp_path / "claude.json").write_text(json.dumps({"mcpServers": {"crm": crm}, "projects": projects}))
    customs("import", "claude.json", "--allow", "*", "--profile", "workspace", cwd=tmp_path)
    routes = load_policy(tmp_path / "customs.yaml").routes
    assert {name: (it.profile, list(it.grants[0].tools)) for name, it in routes.items()} == {
        "crm": ("workspace", ["get_order", "delete_order"]),
        "crm-shop": ("workspace", ["*"]),  # which could not be asked
    }
    said = customs("client", "cursor", "--hours", "168", cwd=tmp_path, env=os.environ | {"CRM_KEY": "k"})
    bearer = json.loads(said.stdout)["mcpServers"]["customs"]["headers"]["Authorization"]
    claims = jwt.decode(bearer.split()[1], options={"verify_signature": False})
    assert claims["exp"] - claims["iat"] == 168 * 3600
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    untracked = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=tmp_path)
    assert list(tmp_path.glob(".customs/keys/*")) and untracked.split() == [b"claude.json", b"customs.yaml"]
