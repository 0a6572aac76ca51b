"""Each person's own account at a server."""

import asyncio
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import mcp_types
import psutil
import pytest
import re2
from aiohttp import web
from mcp.shared.exceptions import MCPError
from yarl import URL

from console.services.shared import changing
from gateway.connections import discovery
from gateway.connections.records import LINK_SECONDS, Connections
from gateway.identity.fetch import FetchError
from infra.config_file import load_config
from schemas.errors import ConfigError
from tests.support.clock import MovableClock
from tests.support.kafka import kafka_settings, messages
from tests.support.programs import eventually, free_port, running
from tests.support.provider import Browser, link_in
from tests.support.servers import python_client
from tests.support.stack import Stack
from tests.support.third_party import python_bin
from tests.support.upstream import serving, text_result

LATIN_1 = re2.Options()
LATIN_1.encoding = re2.Options.Encoding.LATIN1


def test_a_link_costs_the_server_nothing_and_two_people_then_reach_it_as_themselves(company, ana, newcomer):
    third, bob = company.third_party, newcomer()
    before = len(third.server.received)
    first = ana.call("hub", "whoami")
    assert first.result["isError"] and link_in(first) == link_in(ana.call("hub", "echo", at=company.two))
    assert company.one.last_call()["rule"] == "connection.required" and len(third.server.received) == before
    page = ana.browser.get(link_in(first))
    assert all(word in page.text for word in ("bot", f"{third.url}/mcp", "read")) and third.asked == []
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    ana.connect(), bob.connect()
    assert [it.call("hub", "whoami", at=company.two).text for it in (ana, bob)] == [ana.name, bob.name]
    assert (third.asked[0]["resource"], third.asked[0]["code_challenge_method"]) == (
        f"{third.url}/mcp",
        "S256",
    )
    assert [it["redirect_uris"] for it in third.clients] == [[f"{company.one.base}/me/callback/hub"]]
    assert company.actions(ana.name) == [("connect", ana.name)]


def test_each_agent_needs_the_persons_consent(company, ana):
    ana.connect()
    ana.connect(agent="other")
    assert len(company.third_party.asked) == 1 and ana.call("hub", "whoami", agent="other").text == ana.name


def test_a_link_of_someone_else_altered_or_replayed_connects_nothing(company, ana, newcomer):
    link, eve = link_in(ana.call("hub", "whoami")), newcomer()
    home = eve.browser.get(f"{company.one.base}/me")
    assert eve.browser.get(link).status_code == eve.browser.submit(home, link).status_code == 403
    assert ana.browser.get(link[:-1] + "x").status_code == 403
    bearer = {"Authorization": f"Bearer {ana.token('hub')}"}
    with Browser("nobody") as agent:
        assert agent.get(link, headers=bearer, follow_redirects=False).status_code == 303
        assert agent.post(link, headers=bearer).status_code == 401
    page = ana.browser.get(link)
    assert ana.browser.submit(page, csrf="guessed").status_code == 403
    assert "Nothing was connected" in ana.browser.submit(page, decision="decline").text
    assert company.third_party.asked == [] and ana.connect() == link
    company.one.customs("connections", "revoke", "hub", ana.name)
    assert ana.browser.get(link).status_code == ana.browser.submit(page).status_code == 403
    assert link_in(eve.call("hub", "whoami")) != link


def test_a_link_expires(company, ana):
    async def invitation_after(seconds):
        async with changing(load_config(company.one.path)) as (config, shared, recorder):
            shared.clock = MovableClock()
            shared.clock.advance(seconds)
            return await Connections(config, shared, recorder).invitation(ana.name, link.rpartition("/")[2])

    link = link_in(ana.call("hub", "whoami"))
    assert [bool(asyncio.run(invitation_after(seconds))) for seconds in (0, LINK_SECONDS)] == [True, False]


def test_the_way_back_works_once_and_only_in_the_browser_that_consented(company, ana):
    page = ana.browser.get(link_in(ana.call("hub", "whoami")))
    onward = ana.browser.submit(page, follow=False).headers["Location"]
    back = ana.browser.get(onward, follow_redirects=False).headers["Location"]
    with Browser(ana.name) as elsewhere:
        elsewhere.get(f"{company.one.base}/me")
        assert elsewhere.get(back).status_code == 403
    assert ana.browser.get(str(URL(back).update_query(state="other"))).status_code == 403
    assert ana.browser.get(back.replace("/callback/hub", "/callback/plain")).status_code == 403
    assert [ana.browser.get(back).status_code for _ in range(2)] == [200, 403]


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("answer", {"iss": "https://elsewhere.example"}, "not from the server"),
        ("answer", {"iss": None}, "not from the server"),
        ("answer", {"code": None, "error": "access_denied"}, "access_denied"),
        ("resource", {"resource": "https://elsewhere.example/mcp"}, "for another resource"),
        ("metadata", {"issuer": "https://elsewhere.example"}, "for another issuer"),
        ("metadata", {"code_challenge_methods_supported": None}, "PKCE"),
        ("metadata", {"authorization_endpoint": "javascript:alert(1)"}, "not a public HTTPS address"),
    ],
)
def test_a_provider_that_breaks_the_rules_connects_nothing(company, ana, part, change, words):
    getattr(company.third_party, part).update(change)
    page = ana.browser.get(link_in(ana.call("hub", "whoami")))
    assert words in (ana.browser.submit(page) if page.status_code == 200 else page).text
    assert ana.call("hub", "whoami").result["isError"]


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_learnt_endpoint_cannot_lead_to_another_private_address(company, ana, scheme):
    reached = []

    async def bystander(request):
        reached.append(request.path)
        return web.json_response({})

    with serving(bystander) as url:
        company.third_party.metadata["token_endpoint"] = url.replace("http", scheme)
        failed = ana.browser.submit(ana.browser.get(link_in(ana.call("hub", "whoami"))))
    assert failed.status_code == 502 and reached == []
    assert ("not a public address" if scheme == "https" else "is not fetched") in failed.text


@pytest.mark.parametrize("endpoint", ["http://id.example.com/a", "https://10.0.0.1/a", "https://localhost/a"])
def test_a_browser_is_sent_only_to_a_public_https_address(endpoint):
    with pytest.raises(FetchError):
        discovery._for_browsers(endpoint, "https://mcp.example.com/mcp")


def test_fifty_racing_calls_on_two_replicas_refresh_once(company, ana):
    third = company.third_party
    third.life = 1
    ana.connect()
    third.life, third.delay = 3600, 0.3
    time.sleep(1)
    del third.access[third.issued[-2]]
    assert [it.text for it in ana.race(50, "hub", "whoami")] == [ana.name] * 50 and third.refreshes == 1


def test_a_token_that_the_server_rejects_early_is_refreshed_once_and_still_scrubbed(company, ana):
    ana.connect()
    third = company.third_party
    ana.race(2, "hub", "leak")
    del third.access[third.issued[-2]]
    assert {it.text for it in ana.race(20, "hub", "leak")} == {"You sent [CUSTOMS-REDACTED:secret] today"}
    assert third.refreshes == 1


def test_a_provider_that_is_down_loses_no_token_and_a_revoked_grant_gives_a_new_link(company, ana):
    third, first = company.third_party, ana.connect()
    third.is_down = True
    third.access.clear()
    failed = ana.call("hub", "whoami")
    assert failed.status == 502 and "cannot be refreshed now, and is kept" in failed.error["message"]
    third.is_down = False
    assert ana.call("hub", "whoami").text == ana.name
    third.access.clear(), third.refresh.clear()
    assert ana.connect() != first and ana.call("hub", "whoami").text == ana.name
    assert [action for action, _ in company.actions(ana.name)] == ["connect", "disconnect", "connect"]


def test_a_scope_challenge_gives_a_link_that_asks_for_more(company, ana):
    ana.connect()
    link_in(ana.call("hub", "admin"))
    assert ana.call("hub", "whoami").text == ana.name
    ana.connect(tool="admin")
    assert company.third_party.asked[-1]["scope"] == "read admin" and ana.call("hub", "admin").text == "{}"


def test_a_kill_in_mid_refresh_ends_in_a_new_link_and_a_changed_route_gets_no_old_token(
    company, ana, newcomer
):
    third, bob, routes = company.third_party, newcomer(), company.routes()
    ana.connect(), bob.connect()
    doomed = company.replica("doomed")
    with doomed.running("gateway") as process, ThreadPoolExecutor() as threads:
        assert bob.call("hub", "whoami", at=doomed).text == bob.name
        doomed.configure(routes=routes | {"hub": routes["hub"] | {"upstream": f"{third.url}/other/mcp"}})
        eventually(lambda: bob.call("hub", "whoami", at=doomed).result.get("isError"))
        doomed.configure(routes=routes)
        eventually(lambda: bob.call("hub", "whoami", at=doomed).text == bob.name)
        third.access.clear()
        third.delay = 30
        threads.submit(ana.call, "hub", "whoami", at=doomed)
        eventually(lambda: third.refreshes)
        process.kill()
    third.delay = 0
    ana.connect()
    assert ana.call("hub", "whoami").text == ana.name


def test_a_warm_call_makes_no_query_and_a_revocation_holds_everywhere_in_five_seconds(company, ana):
    ana.connect()
    ana.race(2, "hub", "whoami")
    before = company.postgres.queries()
    assert {it.text for it in ana.race(40, "hub", "whoami")} == {ana.name}
    assert company.postgres.queries() == before
    listed = company.one.customs("connections", "list", "--format", "jsonl").stdout
    assert any(json.loads(line)["person"] == ana.name for line in listed.splitlines())
    company.one.customs("connections", "revoke", "hub", f" {ana.name.upper()} ")
    eventually(lambda: all(it.result.get("isError") for it in ana.race(2, "hub", "whoami")), 5)
    assert company.third_party.revoked == company.third_party.issued[-1:]
    assert "has no connection" in company.one.customs("connections", "revoke", "hub", ana.name, code=1).stderr


def test_a_persons_page_shows_and_removes_only_their_own(company, ana, newcomer):
    ana.connect()
    bob, home = newcomer(), f"{company.one.base}/me"
    theirs = bob.browser.get(home)
    assert "hub" not in theirs.text and ana.name not in theirs.text
    bob.browser.submit(theirs, f"{home}/disconnect", route="hub")
    assert (
        ana.call("hub", "whoami").text == ana.name and "used by bot" in (page := ana.browser.get(home)).text
    )
    assert "used by bot" not in ana.browser.submit(page, f"{home}/disconnect", route="hub").text
    assert link_in(ana.call("hub", "whoami")) and company.actions(ana.name)[-1] == ("disconnect", ana.name)
    assert "signed out" in ana.browser.submit(page, f"{home}/sign-out").text
    assert ana.browser.submit(page, f"{home}/disconnect").status_code == 401


def test_a_pasted_key_reaches_a_server_with_no_oauth(company, ana):
    home = f"{company.one.base}/me"
    assert (
        ana.browser.submit(ana.browser.get(home), f"{home}/key", route="keyed", key="a b").status_code == 400
    )
    ana.browser.submit(ana.browser.get(home), f"{home}/key", route="keyed", key=" my-own-key\r\n")
    ana.connect("keyed", "echo")
    ana.connect("plain", "echo", key="another-key")
    company.upstream.answers["mirror"] = lambda received: text_result(received.headers["X-Key"])
    assert ana.call("keyed", "mirror").text == "[CUSTOMS-REDACTED:secret]"
    ana.call("plain", "echo")
    keyed, plain = company.upstream.calls
    assert (keyed.headers["X-Key"], plain.headers["Authorization"]) == ("my-own-key", "Bearer another-key")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_official_client_starts_unconnected_finds_the_link_and_goes_on(company, ana, mode):
    sessions = []

    def initialize(received):
        hello = {
            "protocolVersion": "2025-11-25",
            "capabilities": {},
            "serverInfo": {"name": "s", "version": "1"},
        }
        sessions.append(received.params["capabilities"])
        return web.json_response(json.loads(received.reply(hello)), headers={"Mcp-Session-Id": "real"})

    company.third_party.server.answers["initialize"] = initialize
    async with python_client(company.one.url("hub"), ana.token("hub"), mode=mode) as client:
        (offered,) = (await client.list_tools()).tools
        assert "/me/connect/" in offered.description and (await client.call_tool(offered.name)).is_error
        ana.connect()
        assert not (await client.call_tool(offered.name)).is_error
        assert [(await client.call_tool("whoami")).content[0].text for _ in range(2)] == [ana.name] * 2
    session = company.third_party.server.calls[-1].headers.get("Mcp-Session-Id")
    assert (len(sessions), session) == ((1, "real") if mode == "legacy" else (0, None))


async def test_a_client_that_opens_urls_carries_on_by_itself(company, ana):
    async def open_url(context, params):
        ana.browser.submit(ana.browser.get(params.url))
        return mcp_types.ElicitResult(action="accept")

    async with python_client(
        company.one.url("hub"), ana.token("hub"), elicitation_callback=open_url
    ) as client:
        assert (await client.call_tool("whoami")).content[0].text == ana.name
    assert not {"requestState", "inputResponses"} & company.third_party.server.calls[-1].params.keys()


def test_a_pasted_key_reaches_only_that_persons_own_child(company, ana, newcomer):
    def child_of(person):
        seen = json.loads(person.call("local", "show").text)
        assert seen["env"]["KEY"] == "[CUSTOMS-REDACTED:secret]"
        return psutil.Process(seen["pid"]).environ()["KEY"]

    bob, home = newcomer(), f"{company.one.base}/me"
    ana.connect("local", "show", key="the-key-of-ana"), bob.connect("local", "show", key="the-key-of-bob")
    assert (child_of(ana), child_of(bob)) == ("the-key-of-ana", "the-key-of-bob")
    ana.browser.submit(ana.browser.get(home), f"{home}/key", route="local", key="her-second-key")
    assert child_of(ana) == "her-second-key"


def test_a_child_ends_on_every_replica_once_its_key_is_replaced_or_revoked(company, ana, newcomer):
    def child_of(person):
        return json.loads(person.call("local", "show", at=company.two).text)["pid"]

    bob, home = newcomer(), f"{company.one.base}/me"
    ana.connect("local", "show", key="the-key-of-ana"), bob.connect("local", "show", key="the-key-of-bob")
    first, bobs = child_of(ana), child_of(bob)
    ana.browser.submit(ana.browser.get(home), f"{home}/key", route="local", key="her-second-key")
    eventually(lambda: not psutil.pid_exists(first))
    second = child_of(ana)
    ana.browser.submit(ana.browser.get(home), f"{home}/disconnect", route="local")
    eventually(lambda: not psutil.pid_exists(second))
    assert child_of(bob) == bobs


@pytest.mark.parametrize(
    ("upstream", "key", "words"),
    [
        ({"command": ["cat"], "shared": True}, {"key_env": "KEY"}, "a shared child takes no person's key"),
        ({"command": ["cat"]}, {}, "needs `key_env`"),
        ("https://crm.example/mcp", {"key_env": "KEY"}, "a URL takes none"),
    ],
)
def test_a_key_that_could_not_reach_its_person_is_refused_at_load(tmp_path, upstream, key, words):
    stack = Stack(tmp_path, routes={"crm": {"upstream": upstream, "credential": {"type": "connect", **key}}})
    with pytest.raises(ConfigError, match=words):
        load_config(stack.path)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_on_an_endpoint_an_unconnected_server_leaves_the_list_whole_and_a_call_can_wait(
    company, ana, mode
):
    async def listed():
        return {it.name for it in (await client.list_tools(cache_mode="bypass")).tools}

    async def approve(context, params):
        ana.decide(params.url)
        return mcp_types.ElicitResult(action="accept")

    hello = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
    hello["serverInfo"] = {"name": "server", "version": "1"}
    company.upstream.answers["initialize"] = company.third_party.server.answers["initialize"] = hello
    url, token = company.one.url("all"), ana.token("all")
    async with python_client(url, token, mode=mode) as client:
        assert await listed() == {"hub_customs_connect", "desk_echo"}
        link = (await client.call_tool("hub_customs_connect")).content[0].text.split()[-1]
        assert "Connected" in ana.browser.submit(ana.browser.get(link)).text
        assert {"hub_whoami", "desk_echo"} < await listed()
        assert (await client.call_tool("hub_whoami")).content[0].text == ana.name
        await client.call_tool("desk_inbox")
        assert "/me/approvals/" in (await client.call_tool("desk_purge")).content[0].text
    async with python_client(url, token, mode=mode, elicitation_callback=approve) as client:
        if mode == "legacy":
            with pytest.raises(MCPError) as held:
                await client.call_tool("bank_receipt", {"n": 1})
            ana.decide(held.value.error.data["elicitations"][0]["url"])
        assert (await client.call_tool("bank_receipt", {"n": 1})).content[0].text == '{"n": 1}'


def test_the_configured_rate_is_the_real_one_across_replicas(company, ana):
    before = company.postgres.queries()
    statuses = [it.status for it in ana.race(300, "crm", "echo", agent="limited")]
    assert company.postgres.queries() - before < 200
    time.sleep(3 * (statuses.count(200) < 200))  # what a replica has leased and not used goes back
    statuses += [it.status for it in ana.race(30, "crm", "echo", agent="limited")]
    assert statuses.count(200) == len(company.upstream.calls) == 200


def test_while_the_state_is_away_only_the_calls_that_need_it_are_refused(company, ana):
    ana.connect()
    with company.postgres.away():
        assert ana.call("hub", "whoami", at=company.two).status == 503
        assert company.two.last_call()["rule"] == "state.unavailable"
        assert ana.call("crm", "echo").text == "{}"
        assert "FAIL  shared state" in company.one.customs("doctor", code=1).stdout
    assert ana.call("hub", "whoami", at=company.two).text == ana.name


def test_no_token_is_in_a_file_the_database_or_a_log(company, ana):
    ana.connect()
    ana.race(2, "hub", "leak")
    kafka = kafka_settings()
    with (on_kafka := company.replica("kafka", kafka=kafka)).running("gateway"):
        company.third_party.access.clear()
        assert "You sent" in ana.call("hub", "leak", at=on_kafka).text
        published = [it.value for topic in ("events", "control") for it in messages(kafka, topic)]
    assert any(b"You sent" in value for value in published)
    files = [path for folder in (company.folder, company.postgres.folder) for path in folder.rglob("*")]
    parts = [*published, company.postgres.tool("pg_dump", company.database).stdout]
    for path in files:
        with contextlib.suppress(OSError):
            parts.append(path.read_bytes())
    everything = b"".join(parts)
    assert everything.count(ana.name.encode())
    tokens = [token.encode() for token in (*company.third_party.issued, "its-secret", "my-own-key")]
    found = re2.search(b"|".join(tokens + [token.hex().encode() for token in tokens]), everything, LATIN_1)
    assert found is None


def test_with_development_tokens_one_machine_is_enough_and_suspending_and_erasing_cover_it(company, tmp_path):
    route = company.routes()["hub"] | {
        "credential": {"type": "connect", "client_id": "ours", "scopes": ["all"]}
    }
    stack = Stack(tmp_path, issuers=None, development_tokens=True, routes={"crm": route})
    with stack.running(), Browser("dev") as browser:
        token = stack.customs("token", "--person", "dev", "--agent", "bot").stdout.strip()
        assert "customs token --sign-in" in browser.get(link_in(stack.call("whoami", token=token))).text
        once = stack.customs("token", "--sign-in", "--person", "dev").stdout.strip()
        assert "Connected" in browser.submit(browser.get(once)).text and browser.get(once).status_code == 403
        assert (company.third_party.asked[0]["client_id"], stack.call("whoami", token=token).text) == (
            "ours",
            "dev",
        )

        stack.customs("people", "suspend", "dev")
        eventually(lambda: stack.call("whoami", token=token).status == 403)
        assert "You are suspended" in browser.get(f"{stack.base}/me").text
        stack.customs("people", "suspend", "dev", "--resume")
        eventually(lambda: stack.call("whoami", token=token).status == 200)
        assert "Revoked 1" in stack.customs("audit", "erase", "--person", "dev", "--yes").stdout
        eventually(lambda: stack.call("whoami", token=token).result.get("isError"), 5)


FASTMCP_SERVER = """
import sys
from fastmcp import FastMCP
from fastmcp.server.auth.providers.in_memory import InMemoryOAuthProvider
from mcp.server.auth.settings import ClientRegistrationOptions

options = ClientRegistrationOptions(enabled=True, valid_scopes=["notes"])
url = f"http://127.0.0.1:{sys.argv[1]}"
auth = InMemoryOAuthProvider(base_url=url, client_registration_options=options, required_scopes=["notes"])
server = FastMCP("notes", auth=auth)

@server.tool
def expire() -> str:
    auth.access_tokens.clear()
    return "expired"

server.run("http", host="127.0.0.1", port=int(sys.argv[1]), show_banner=False)
"""


def test_fastmcps_own_oauth_server_registers_connects_and_refreshes(company, ana, tmp_path):
    port = free_port()
    route = company.routes()["hub"] | {"upstream": f"http://127.0.0.1:{port}/mcp"}
    stack = Stack(tmp_path, **company.settings | {"routes": {"notes": route}, "endpoints": None})
    token = stack.token("notes", ana.name, iss=company.issuer.url)
    server = [python_bin() / "python", "-c", FASTMCP_SERVER, port]
    with running(server, tmp_path / "server.log", port=port), stack.running("gateway"):
        page = ana.browser.get(link_in(stack.call("expire", route="notes", token=token)))
        assert "Connected" in ana.browser.submit(page).text
        assert [stack.call("expire", route="notes", token=token).text for _ in range(2)] == ["expired"] * 2


def test_with_kafka_connections_need_a_shared_state(tmp_path):
    limited = {"upstream": "http://127.0.0.1:1/mcp", "agents": {"bot": {"rate_limits": [{"calls": 1}]}}}
    stack = Stack(tmp_path, kafka={"bootstrap": "127.0.0.1:1"}, routes={"crm": limited})
    assert "count for each machine" in stack.customs("check").stderr
    stack.configure(routes={"crm": limited | {"credential": {"type": "connect"}}})
    assert "connections need `state.url`" in stack.customs("check", code=2).stderr
