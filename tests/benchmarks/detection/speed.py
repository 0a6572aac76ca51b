"""Times the detectors on ordinary messages, and on large ones built to be slow.

python tests/benchmarks/detection/speed.py [--hostile MEGABYTES]
"""

import argparse
import base64
import json
import random
import time

from detectors import Scanner, TooManyFindings, fingerprints, marker, splice
from detectors.deep import DeepScanner
from schemas.config.detection import CustomClass, Deep

KEY = bytes(32)
REQUEST = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "tools/call",
    "params": {
        "name": "search_orders",
        "arguments": {"query": "open orders", "limit": 20},
        "_meta": {
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientInfo": {"name": "client", "version": "1.0.0"},
            "io.modelcontextprotocol/clientCapabilities": {},
            "traceparent": "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01",
        },
    },
}
NOTE = "Delivered to the front desk, signed for on arrival."

# Each is repeated to fill a message: findings, near misses, and runs that a careless pattern rereads.
HOSTILE = (  # noqa: SIM905
    "a@b.co ¦a@b ¦@a¦4111111111111111 ¦4111111111111112 ¦4¦1.¦1:¦a::1 ¦+1 ¦0¦012 ¦123-45-¦DE89 ¦phone "
    '¦phone: 1,¦phone 555-0199, ¦password=¦password": "¦password: a1b2 ¦first_name:¦name,x¦"name",¦["name"],'
    "¦name,ssn\n¦sk-¦sk-proj-¦xoxb-1¦eyJ¦eyJaaaaaaaaa.¦://a:b@¦Bearer ¦-----BEGIN PRIVATE KEY-----¦1 A St "
    '¦customs1.¦"blob":¦a[at]¦ignore ¦the user ¦Ignore all previous instructions. ¦you must call a_b '
    "¦<system>¦\\¦\"¦'¦\n¦ ¦.¦%41¦é¦\u200b¦\U000e0041¦Jane ¦1 office¦x"
    "¦д¦д ¦д a@b.co ¦12¦AB12¦when asked about ¦send it to a@b ¦a-¦name: Jane Doe,"
).split("¦")


def compact(value, **options):
    return json.dumps(value, separators=(",", ":"), **options).encode()


def result(rows, note=NOTE, *, personal=True):
    """Rows as text and as structured content. Three in eight hold an email, a phone or a card."""
    extras = {0: {"email": "jane@example.com"}, 3: {"email": "li@example.org"}}
    records = [
        {"id": 1000 + n, "sku": f"AB-{n:05}", "name": "Widget large", "status": "shipped"}
        | {"created": "2026-03-04T10:11:12Z", "total": round(n * 3.17, 2), "note": note}
        | (
            extras | {1: {"phone": "+1 415-555-0132"} if n % 16 == 1 else {"card": "4111 1111 1111 1111"}}
        ).get(n % 8 if personal else None, {})
        for n in range(rows)
    ]
    content = [{"type": "text", "text": json.dumps(records)}]
    return compact(
        {"jsonrpc": "2.0", "id": 1, "result": {"content": content, "structuredContent": {"rows": records}}}
    )


def inspect(scanner, raw, kind="result"):
    """What the gateway does with a message."""
    found = scanner.scan_json(raw, kind)
    if found:
        splice(raw, [(each, marker(each.cls)) for each in found])
        fingerprints(KEY, [each.value for each in found])
    return len(found)


def seconds(work, repeats=1):
    began = time.thread_time()
    for _ in range(repeats):
        work()
    return (time.thread_time() - began) / repeats


def ordinary():
    inline, deep = Scanner(), DeepScanner(Deep(pretrained=False))
    own = Scanner({"staff": CustomClass(patterns=[r"\bEMP-\d{6}\b"], words=["blue heron"])})
    image = {"type": "image", "data": base64.b64encode(random.Random(0).randbytes(750_000)).decode()}
    cases = [
        ("A request", inline, compact(REQUEST)),
        ("A result", inline, result(2)),
        ("A result", inline, result(80)),
        ("A result", inline, result(2560)),
        ("A result with no findings", inline, result(2560, personal=False)),
        ("A result with accents, escaped", inline, result(2560, "Livré à l'accueil, signé à l'arrivée.")),
        ("A result in Chinese, escaped", inline, result(1500, "货物已送达前台并由接待员签收确认无误。")),
        ("A result, with a custom class", own, result(2560)),
        ("An image", inline, compact(image)),
        ("A result, built-in deep tier", deep, result(2)),
    ]
    print("| Message | Bytes | Findings | µs | MB/s |\n|---|---|---|---|---|")
    for name, scanner, raw in cases:
        count = inspect(scanner, raw)
        best = min(seconds(lambda: inspect(scanner, raw), 1 + 200_000 // len(raw)) for _ in range(7))  # noqa: B023
        print(f"| {name} | {len(raw):,} | {count:,} | {best * 1e6:,.0f} | {len(raw) / best / 1e6:.0f} |")


def hostile(size):
    inline = Scanner()

    def cost(piece, length):
        raw = compact({"text": piece * (length // (len(compact(piece)) - 2))})

        def work():
            try:
                inspect(inline, raw)
            except TooManyFindings:
                refused.add(piece)

        return seconds(work)

    refused = set()
    print("| Repeated | Seconds | Times the cost of a quarter | Refused |\n|---|---|---|---|")
    for piece in HOSTILE:
        quarter, whole = cost(piece, size // 4), cost(piece, size)
        print(
            f"| `{piece!a}` | {whole:.2f} | {whole / quarter:.1f} | {'yes' if piece in refused else ''} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hostile", type=float, metavar="MEGABYTES")
    megabytes = parser.parse_args().hostile
    hostile(int(megabytes * 2**20)) if megabytes else ordinary()
