"""Servers that the gateway starts itself."""

import json
import os
import pwd
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.protocol.lines import Lines, LineTooLong
from gateway.upstream import confinement
from tests.gateway.test_streams import LISTEN, next_message
from tests.support.programs import eventually, missing
from tests.support.stack import Stack, connect

CHILD = Path(__file__).parents[1] / "support/child.py"
AGENTS = {"bot": {"tools": ["*"], "results": {"pii": "pass", "secret": "pass"}}}
ENVIRONMENT = os.environ | {
    "CRM_KEY": "opensesame42",
    "CRM_FILE": "top-of-key\nend-of-key",
    "CUSTOMS_OWN": "ours alone",
}


def route(version="2025-11-25", *arguments, **program):
    upstream = {
        "command": [sys.executable, str(CHILD), version, *arguments],
        "env": {"API_KEY": "${CRM_KEY}", "KEY_FILE": "${CRM_FILE}", "LEVEL": 3},
    }
    return {"upstream": upstream | program, "legacy": True, "agents": AGENTS}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    routes = {
        "crm": route("2025-11-25", "$(id); *"),
        "oldest": route("2024-11-05"),
        "brittle": route("2025-11-25", "brittle"),
        "shared": route(shared=True),
        "rooted": route(roots=True),
        "brief": route(idle_seconds=0.1),
        "tampered": route(sha256="0" * 64),
        "absent": route(command=["no-such-program"]),
    }
    stack = Stack(tmp_path_factory.mktemp("stdio"), routes=routes)
    with stack.running("gateway", env=ENVIRONMENT):
        yield stack
    assert '"level":"error"' not in stack.log.read_text(), stack.log.read_text()[-3000:]


def show(stack, route="crm", person="person-1", name="show", **options):
    return json.loads(stack.call(name, route=route, token=stack.token(route, person), **options).text)


def gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_child_gets_no_shell_and_only_its_own_environment_and_its_start_is_recorded(stack):
    shown = show(stack, person="first")
    assert shown["argv"] == ["$(id); *"] and shown["env"].keys() - {"LC_CTYPE"} == {
        "PATH",
        "HOME",
        "API_KEY",
        "KEY_FILE",
        "LEVEL",
    }
    assert (shown["env"]["API_KEY"], shown["env"]["LEVEL"]) == ("[CUSTOMS-REDACTED:secret]", "3")
    (started,) = [event["record"] for event in stack.events("launch") if event["record"]["person"] == "first"]
    assert (started["route"], started["target"], len(started["detail"]["sha256"])) == (
        "crm",
        sys.executable,
        64,
    )
    assert "opensesame42" not in json.dumps(stack.events())


def test_each_person_has_a_child_for_both_eras_unless_the_route_shares_one(stack):
    assert show(stack)["pid"] == show(stack, modern=False)["pid"] != show(stack, person="person-2")["pid"]
    assert show(stack, "shared")["pid"] == show(stack, "shared", "person-2")["pid"]


def test_a_server_of_2024_is_reached_and_the_record_holds_both_revisions(stack):
    found = stack.send("server/discover", route="oldest").result
    assert found["capabilities"] == {"tools": {"listChanged": True}} and found["resultType"] == "complete"
    assert (stack.last_call()["protocol_version"], stack.last_call()["server_version"]) == (
        "2026-07-28",
        "2024-11-05",
    )
    begun = stack.send("initialize", {"protocolVersion": "2025-06-18"}, route="oldest", modern=False)
    assert begun.result["protocolVersion"] == "2025-06-18"
    assert show(stack, "oldest", modern=False, headers={"Mcp-Session-Id": begun.headers["Mcp-Session-Id"]})


def test_a_server_that_ends_on_anything_but_initialize_is_reached_and_not_troubled_again(stack):
    assert show(stack, "brittle")["pid"] != show(stack, "brittle", "person-2")["pid"]
    assert [each["record"]["route"] for each in stack.events("launch")].count("brittle") == 3


def test_a_shared_child_lists_nobodys_tasks(stack):
    legacy = {"route": "shared", "modern": False}
    session = {"Mcp-Session-Id": stack.send("initialize", **legacy).headers["Mcp-Session-Id"]}
    assert "other people's" in stack.send("tasks/list", headers=session, **legacy).error["message"]


def test_a_question_whose_caller_has_left_is_declined(stack):
    token = stack.token(person="asked")
    with connect(*stack.request("tools/call", {"name": "ask"}, token=token, modern=False)) as stream:
        assert next_message(stream)["method"] == "elicitation/create"
    eventually(lambda: "the caller has left" in json.dumps(show(stack, person="asked")["heard"]))


def test_ids_and_progress_tokens_are_remapped_and_come_back_exactly(stack):
    answer = stack.send("tools/call", {"name": "progress", "_meta": {"progressToken": "mine"}}, id="same")
    assert (answer.messages[0]["params"]["progressToken"], answer.json["id"]) == ("mine", "same")
    heard = json.loads(answer.text)["heard"][-1]
    assert heard["params"]["_meta"] == {"progressToken": heard["id"]} and heard["id"] != "same"


def was_cancelled(stack, person):
    heard = show(stack, person=person)["heard"]
    hung = [each["id"] for each in heard if each.get("params", {}).get("name") == "hang"]
    return hung and {"requestId": hung[0]} in [each.get("params") for each in heard]


def test_a_caller_who_leaves_or_cancels_cancels_the_request(stack):
    from concurrent.futures import ThreadPoolExecutor

    from tests.gateway.test_fairness import never_reading

    with never_reading(*stack.request("tools/call", {"name": "hang"}, token=stack.token(person="leaver"))):
        eventually(lambda: "hang" in json.dumps(show(stack, person="leaver")["heard"]))
    eventually(lambda: was_cancelled(stack, "leaver"))
    legacy = {"modern": False, "token": stack.token(person="canceller")}
    legacy["headers"] = {"Mcp-Session-Id": stack.send("initialize", **legacy).headers["Mcp-Session-Id"]}
    with ThreadPoolExecutor() as pool:
        call = pool.submit(stack.call, "hang", id=9, **legacy)
        eventually(lambda: "hang" in json.dumps(show(stack, person="canceller")["heard"]))
        assert stack.send("notifications/cancelled", {"requestId": 9}, id=None, **legacy).status == 202
        assert "cancelled" in call.result().error["message"]
    eventually(lambda: was_cancelled(stack, "canceller"))


def test_what_is_not_json_goes_to_the_log_masked(stack):
    assert show(stack, name="chatter")
    eventually(lambda: "mail [CUSTOMS-REDACTED:email]" in stack.log.read_text())
    log = stack.log.read_text()
    assert "debug: [CUSTOMS-REDACTED:secret]" in log and "opensesame42" not in log and "xxxx" not in log
    assert "slow disk" in log and "of-key" not in log


@pytest.mark.parametrize("name", ["crm", "shared", "rooted"])
def test_roots_are_offered_only_where_the_route_opts_in(stack, name):
    meta = {"io.modelcontextprotocol/clientCapabilities": {"roots": {}}}
    params = {"name": "roots", "_meta": meta}
    greeting = next(each for each in show(stack, name)["heard"] if each.get("method") == "initialize")
    assert ("roots" in greeting["params"]["capabilities"]) == (name == "rooted")
    answer = stack.send("tools/call", params, route=name)
    if name == "rooted":
        given = {key: {"roots": [{"uri": "file:///srv"}]} for key in answer.result["inputRequests"]}
        again = params | {"requestState": answer.result["requestState"], "inputResponses": given}
        assert stack.send("tools/call", again | {"name": "show"}, route=name).error
        assert json.loads(stack.send("tools/call", again, route=name).text)["result"] == {
            "roots": [{"uri": "file:///srv"}]
        }
        assert "over" in stack.send("tools/call", again, route=name).error["message"]
    else:
        assert "error" in json.loads(answer.text)


def test_a_legacy_servers_news_reaches_a_modern_subscription(stack):
    with connect(*stack.request("subscriptions/listen", LISTEN, id="news")) as stream:
        assert next_message(stream)["params"]["notifications"] == {"toolsListChanged": True}
        show(stack, name="announce")
        news = next_message(stream)
    assert (news["method"], *news["params"]["_meta"].values()) == ("notifications/tools/list_changed", "news")


def test_a_child_that_dies_fails_its_call_and_is_started_again_with_back_off(stack):
    first, token = show(stack, person="unlucky")["pid"], stack.token(person="unlucky")
    assert "ended with code 3" in stack.call("die", token=token).error["message"]
    assert show(stack, person="unlucky")["pid"] != first
    eventually(lambda: "tried again in" in stack.call("die", token=token).error["message"])


def test_an_idle_child_is_stopped(stack):
    pid = show(stack, "brief")["pid"]
    eventually(lambda: gone(pid))
    assert show(stack, "brief")["pid"] != pid


@pytest.mark.parametrize(
    ("name", "cause"), [("tampered", "sha256"), ("absent", "no program no-such-program")]
)
def test_a_program_that_may_not_or_cannot_start_says_why(stack, name, cause):
    assert cause in stack.send("tools/list", route=name).error["message"]


def test_a_reload_keeps_unchanged_children_a_limit_holds_and_none_outlives_a_kill(tmp_path):
    stack = Stack(tmp_path, routes={"crm": route(), "old": route()}, limits={"children": 2})
    with stack.running("gateway", env=ENVIRONMENT) as gateway:
        kept, changed = show(stack)["pid"], show(stack, "old")["pid"]
        refused = stack.call("show", token=stack.token(person="third"))
        assert refused.status == 503 and "limits.children" in refused.error["message"]
        stack.configure(
            routes={"crm": route() | {"timeouts": {"idle": 9}}, "old": route(idle_seconds=60)}, limits={}
        )
        eventually(lambda: gone(changed))
        assert show(stack)["pid"] == kept
        pids = show(stack, name="stubborn")
        gateway.kill()
        eventually(lambda: all(map(gone, pids)), 20)


def test_a_child_can_run_as_another_user(tmp_path):
    if os.getuid():
        pytest.skip("only root can change user")
    if not Path("/usr/bin/python3").exists():
        missing("/usr/bin/python3")
    command = ["/usr/bin/python3", "-c", CHILD.read_text(), "2025-11-25"]
    stack = Stack(tmp_path, routes={"crm": route(command=command, user="nobody", cwd="/")})
    with stack.running("gateway", env=ENVIRONMENT):
        assert show(stack)["uid"] == pwd.getpwnam("nobody").pw_uid


def test_a_child_is_kept_out_of_our_files_wherever_that_costs_it_nothing(tmp_path):
    """Laid out as in the image, whose home is the data directory."""
    if not confinement.is_available():
        missing("Landlock")
    work, data, password = tmp_path / "work", tmp_path / "ours/.customs", tmp_path / "password"
    work.mkdir(), password.write_text("opensesame42"), (work / "link").symlink_to(data)
    apart = {"cwd": str(work), "env": {"TMPDIR": str(work), "KEY": f"${{file:{password}}}"}}
    routes = {"crm": route(**apart), "free": route(**apart, confine=False), "inside": route(cwd=str(data))}
    stack = Stack(data.parent, routes=routes | {"beside": route(), "forced": route(confine=True)})

    def opens(name, *paths, mode=os.O_RDONLY):
        return json.loads(stack.call("open", {"paths": list(map(str, paths)), "mode": mode}, route=name).text)

    with stack.running("gateway", env=ENVIRONMENT | {"HOME": str(data)}):
        home, key = Path(show(stack)["env"]["HOME"]), data / "keys/seal.json"
        ours = [key, work / "link/keys/seal.json", next(data.glob("journal/*.db")), password]
        assert opens("crm", *ours) == opens("crm", *ours, mode=os.O_WRONLY) == [False] * 4
        assert opens("crm", work / "new", home / "new", mode=os.O_CREAT) == [True, True]
        assert opens("free", *ours) == [True] * 4 and opens("forced", key) == [False]
        assert opens("beside", data.parent / "new", mode=os.O_CREAT) == [True]
        assert "`cwd` is in the data" in stack.call("show", route="inside").error["message"]
        assert "`cwd` is in the data" in stack.customs("doctor", code=1, env=ENVIRONMENT).stdout
    assert not home.is_relative_to(data) and not home.exists()


@pytest.mark.parametrize("argument", ["/", ".", "--root=..", ".customs", "link"])
def test_check_refuses_a_child_a_directory_that_holds_what_is_ours(tmp_path, argument):
    (tmp_path / "link").symlink_to(tmp_path)
    stack = Stack(tmp_path, routes={"crm": route("2025-11-25", argument)})
    assert (
        "routes.crm.upstream.command.3: this directory holds"
        in stack.customs("check", code=2, env=ENVIRONMENT).stderr
    )


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([b"{}", b"a" * 9, b"\n", b"\r\n", b" "])).map(b"".join), st.integers(1, 9))
def test_lines_are_the_same_wherever_the_chunks_divide(stream, size):
    lines = Lines(12)
    got = [
        line
        for start in range(0, len(stream) + 1, size)
        for line in lines.feed((stream + b"\n")[start : start + size])
    ]
    expected = [LineTooLong if len(line) > 12 else line.strip() for line in stream.split(b"\n")]
    assert [type(line) if isinstance(line, LineTooLong) else line for line in got] == list(
        filter(None, expected)
    )
