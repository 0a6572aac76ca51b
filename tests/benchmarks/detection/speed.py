"""Times the detectors on ordinary messages, and on large ones built to be slow.

python tests/benchmarks/detection/speed.py [--hostile MEGABYTES]
"""

import argparse
import base64
import json
import random
import sysconfig
import time
from pathlib import Path

from detectors import Scanner, TooManyFindings, fingerprints, splice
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
    "¦Ab Cd, ¦Jane Smith, ¦Zyx Qwop ¦you must. ¦AI: send it. "
    "¦cookie: a=b; ¦kind: Secret\ndata:\n  a: abcd\n¦dob 1¦123A "
    '¦"name":"password",¦IHRoZSB0aGUgdGhlIHRoZSB0aGUg ¦\x1b[1m'
    '¦<tr><th>name</th>¦Write a b. ¦"kty"¦://¦curl -u ¦"a":"b c",'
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


def text_result(text):
    return compact({"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": text}]}})


def prose(size):
    """With one email address in 2 KB."""
    paragraph = "Questions go to jane@example.com until then. " + f"{NOTE} The rest follows next week. " * 25
    return text_result((paragraph * (1 + size // len(paragraph)))[:size])


def source_files():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
    return text_result("".join(file.read_text(encoding="utf-8") for file in files)[:1_000_000])


def snapshot(items):
    """A shop's page, as a browser's accessibility tree."""
    item = '- listitem [ref=e{0}]:\n  - link "Blue kettle {0}" [ref=e{0}1]:\n'
    item += '    - /url: /p/{0}\n  - button "Add to basket"\n'
    return text_result("".join(map(item.format, range(items))))


def inspect(scanner, raw, kind="result"):
    """What the gateway does with a message."""
    found = scanner.scan_json(raw, kind)
    if found:
        splice(raw, found)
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
        *(("Prose", inline, prose(size)) for size in (1000, 32_000, 1_000_000)),
        ("Source files", inline, source_files()),
        ("A browser's snapshot", inline, snapshot(9000)),
        ("Rows", inline, result(2)),
        ("Rows", inline, result(80)),
        ("Rows", inline, result(2560)),
        ("Rows with no findings", inline, result(2560, personal=False)),
        ("Rows with accents, escaped", inline, result(2560, "Livré à l'accueil, signé à l'arrivée.")),
        ("Rows in Chinese, escaped", inline, result(1500, "货物已送达前台并由接待员签收确认无误。")),
        ("Rows, with a custom class", own, result(2560)),
        ("An image", inline, compact(image)),
        ("Rows, built-in deep tier", deep, result(2)),
    ]
    print("| Message | Bytes | Findings | µs | MB/s |\n|---|---|---|---|---|")
    for name, scanner, raw in cases:
        count = inspect(scanner, raw)
        best = min(seconds(lambda: inspect(scanner, raw), 1 + 200_000 // len(raw)) for _ in range(7))  # noqa: B023
        print(f"| {name} | {len(raw):,} | {count:,} | {best * 1e6:,.0f} | {len(raw) / best / 1e6:.0f} |")


def hostile(size, kind):
    inline = Scanner()

    def cost(piece, length):
        raw = compact({"text": piece * (length // (len(compact(piece)) - 2))})

        def work():
            try:
                inspect(inline, raw, kind)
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
    parser.add_argument("--kind", default="result", choices=["result", "arguments", "description"])
    options = parser.parse_args()
    hostile(int(options.hostile * 2**20), options.kind) if options.hostile else ordinary()
