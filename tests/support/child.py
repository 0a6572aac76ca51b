"""A legacy stdio server whose tools each show or do one thing. Its first argument is its revision."""

import json
import os
import signal
import subprocess
import sys
import time

heard, version = [], sys.argv[1]


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def can_open(path, mode):
    try:
        os.close(os.open(path, mode))
    except PermissionError:
        return False
    return True


def call(request, name, arguments):
    if name == "hang":
        return None
    if name == "die":
        os._exit(3)
    if name == "chatter":
        print(f"debug: {os.environ['API_KEY']}", "x" * 100_000, sep="\n", flush=True)
        print(json.dumps({"id": request["id"], "level": "warn", "error": "slow disk"}), flush=True)
        print('{"jsonrpc": "2.0", "id": 1e999, "result": {}}', flush=True)
        print(os.environ["KEY_FILE"], file=sys.stderr)
        print("mail ana@corp.example", file=sys.stderr, flush=True)
    if name == "progress":
        send(
            method="notifications/progress",
            params={"progressToken": request["params"]["_meta"]["progressToken"], "progress": 1},
        )
    if name == "roots":
        send(id="r", method="roots/list")
        return json.loads(sys.stdin.readline())
    if name == "ask":
        return send(id=f"q{request['id']}", method="elicitation/create", params={"message": "Sure?"})
    if name == "open":
        return [can_open(path, arguments["mode"]) for path in arguments["paths"]]
    if name == "announce":
        send(method="notifications/tools/list_changed")
    if name == "stubborn":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        grandchild = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        send(
            id=request["id"],
            result={"content": [{"type": "text", "text": json.dumps([os.getpid(), grandchild.pid])}]},
        )
        time.sleep(600)
    return {
        "pid": os.getpid(),
        "uid": os.getuid(),
        "env": dict(os.environ),
        "heard": heard,
        "argv": sys.argv[2:],
    }


for line in sys.stdin:
    heard.append(request := json.loads(line))
    method, params = request.get("method"), request.get("params") or {}
    if "id" not in request or not method:
        continue
    if method == "initialize":
        offer = {"tools": {"listChanged": True}, "tasks": {}}
        send(
            id=request["id"],
            result={
                "protocolVersion": version,
                "capabilities": offer,
                "serverInfo": {"name": "child", "version": "1"},
            },
        )
    elif "brittle" in sys.argv and len(heard) == 1:
        sys.exit("expected initialize")
    elif method == "tools/list":
        send(id=request["id"], result={"tools": [{"name": "show", "inputSchema": {"type": "object"}}]})
    elif method != "tools/call":
        send(id=request["id"], error={"code": -32601, "message": "no such method"})
    elif (output := call(request, params["name"], params.get("arguments"))) is not None:
        send(id=request["id"], result={"content": [{"type": "text", "text": json.dumps(output)}]})
