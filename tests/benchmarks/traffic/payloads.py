"""Results of the kinds that servers return. Each comes in variants, so none is seen twice running."""

import base64
import json
import random

PROSE = (
    "the order was packed at our warehouse and handed to the carrier on time but a storm delayed delivery "
    "so we offered a refund of shipping costs which the customer accepted after reading terms for returns"
)
FOREIGN_PROSE = "Lieferung verzögert wegen Sturm доставка задержана 配送が遅れました livraison retardée"
WORDS, FOREIGN = PROSE.split(), FOREIGN_PROSE.split()


def _prose(rng, count, words=WORDS):
    return " ".join(rng.choices(words, k=count)).capitalize() + "."


def _order(rng, words=WORDS, note=36):
    """About 500 bytes with one personal value."""
    contact = rng.choice(
        [("email", f"user{rng.randrange(10**6)}@example.com")] * 3
        + [("phone", f"+1 415-555-{rng.randrange(100, 200):04}")]
    )
    return {
        "id": f"ord_{rng.getrandbits(48):012x}",
        "created": f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}T{rng.randint(0, 23):02}:15:00Z",
        "status": rng.choice(["open", "shipped", "returned"]),
        "total": round(rng.uniform(5, 900), 2),
        contact[0]: contact[1],
        "items": [{"sku": f"SKU-{rng.randrange(10**5)}", "quantity": rng.randint(1, 5)} for _ in range(2)],
        "note": _prose(rng, note, words),
    }


def _nested(rng, depth):
    return {"level": depth, "children": [_nested(rng, depth - 1)]} if depth else _order(rng)


def _fill(size, make):
    items, total = [], 0
    while total < size - 300:
        items.append(make())
        total += len(json.dumps(json.dumps(items[-1])))
    return items


def _tool(rng, number):
    properties = {word: {"type": "string", "description": _prose(rng, 8)} for word in rng.sample(WORDS, 3)}
    return {
        "name": f"tool_{number}",
        "description": _prose(rng, 20),
        "inputSchema": {"type": "object", "properties": properties},
    }


def _text(value, **options):
    return {"content": [{"type": "text", "text": json.dumps(value, **options)}]}


def result(kind, size, seed):
    """`size` is in bytes, or for `tools` in tools."""
    rng = random.Random(seed)
    match kind:
        case "orders":
            return _text(_fill(size, lambda: _order(rng)))
        case "sparse":
            return _text(_fill(size, lambda: _order(rng, note=700)))
        case "prose":
            paragraphs = (
                f"{_prose(rng, 150)} Write to user{rng.randrange(10**6)}@example.com. {_prose(rng, 205)}"
                for _ in range(size // 1500 + 1)
            )
            return {"content": [{"type": "text", "text": " ".join(paragraphs)[:size]}]}
        case "foreign":
            return _text(_fill(size, lambda: _order(rng, FOREIGN)), ensure_ascii=False)
        case "nested":
            return {"content": [], "structuredContent": {"trees": _fill(size, lambda: _nested(rng, 30))}}
        case "dense":
            return _text(_fill(size, lambda: f"user{rng.randrange(10**9)}@example.com"))
        case "image":
            data = base64.b64encode(rng.randbytes(size * 3 // 4)).decode()
            return {"content": [{"type": "image", "mimeType": "image/png", "data": data}]}
        case "tools":
            rng = random.Random(0)
            return {
                "tools": [_tool(rng, number) for number in range(size)],
                "ttlMs": 0,
                "cacheScope": "public",
            }


def arguments(size, seed):
    rng = random.Random(seed)
    return {"query": _prose(rng, 5), "limit": 20} | ({"document": _prose(rng, size // 6)} if size else {})
