"""One person's timeline, and where a value went."""

import itertools
import re
from collections import Counter, defaultdict
from statistics import fmean
from typing import Any, Final

from aiohttp import web

from console.services import lineage, people
from console.web.backend import BACKEND
from console.web.filters import form_values, read_filter
from console.web.render import Problem, link, page, redirect
from infra.keys import Keys
from infra.store import Row

TIMELINE_CALLS: Final = 200
RECENT_PEOPLE: Final = 12
SHOWN_SIGHTINGS: Final = 200
MAX_NODES: Final = 12  # in each column of the picture

# The picture's geometry, in its own units.
NODE_WIDTH, NODE_HEIGHT, COLUMN_PITCH, ROW_PITCH, HEADING = 220, 44, 370, 60, 30

_FINGERPRINTS: Final = re.compile(r"[0-9a-f]{16}(?:-[0-9a-f]{16})*")

routes = web.RouteTableDef()


@routes.get("/lineage")
async def show(request: web.Request) -> web.Response:
    store, query = request.app[BACKEND].store, request.query
    values = await form_values(request, "lineage", fields=("person", "since", "until"))
    which = read_filter(values["chosen"])
    if "fingerprint" in query:
        if not _FINGERPRINTS.fullmatch(query["fingerprint"]):
            raise Problem(400, "That is not a value's fingerprint", "Enter the value again.")
        seen = await store.ask(lineage.sightings, query["fingerprint"].split("-"), which)
        values |= {"searched": True, "total": len(seen), "capped": len(seen) == lineage.MAX_SIGHTINGS}
        values |= {"sightings": seen[::-1][:SHOWN_SIGHTINGS], "picture": picture(seen)}
    elif which.person:
        calls = await store.ask(lambda store: list(lineage.timeline(store, which, TIMELINE_CALLS + 1)))
        more = calls.pop() if len(calls) > TIMELINE_CALLS else None
        values |= {"turns": _turns(calls), "older": more and link("/lineage", query, until=more["time"])}
    else:
        values["people"] = await store.ask(people.latest, RECENT_PEOPLE)
    return page(request, "lineage", **values)


def _turns(calls: list[Row]) -> list[list[Row]]:
    """Groups calls by the decision behind them. With none, only an agent's consecutive calls go together."""
    turns: dict[str | int, list[Row]] = defaultdict(list)  # an agent's turns may run side by side
    runs = itertools.groupby(calls, lambda call: (call["decision_id"], call["agent"]))
    for number, ((decision, _), run) in enumerate(runs):
        turns[decision or number] += run
    return list(turns.values())


@routes.post("/lineage")
async def follow_value(request: web.Request) -> web.Response:
    """Leads to a value's sightings. It is posted, so that URLs and logs get only its keyed fingerprints."""
    keys, form = Keys(request.app[BACKEND].config).ring("fingerprint"), await request.post()
    prints = lineage.fingerprints_of(keys, str(form.get("value", "")))
    return redirect(link("/lineage", fingerprint="-".join(prints)))


def picture(sightings: list[Row]) -> dict[str, Any]:
    """Three columns: the tools that returned the value, the agents, and the tools that it was sent to."""
    edges: Counter[tuple[tuple[Any, ...], tuple[Any, ...], str]] = Counter()
    sizes: Counter[tuple[Any, ...]] = Counter()
    for seen in sightings:
        sent, agent = seen["direction"] == "sent", (1, seen["agent"], "agent")
        if seen["direction"] == "reported":
            sizes[agent] += 1
            continue
        tool = (2 if sent else 0, seen["target"] or seen["method"], seen["route"])
        # A stand-in in the arguments is restored, so the server gets the real value.
        fate = (
            seen["action"] if seen["action"] in ("pass", "redact", "block") else "pass" if sent else "redact"
        )
        edges[(agent, tool, fate) if sent else (tool, agent, fate)] += 1
        sizes.update((agent, tool))
    columns = [[node for node, _ in sizes.most_common() if node[0] == c][:MAX_NODES] for c in range(3)]
    # Each tool stands level with its agents, as far as it can, so that few lines cross.
    levels = defaultdict(list)
    for row, agent in enumerate(columns[1]):
        for start, end, _ in edges:
            if agent in (start, end):
                levels[end if start == agent else start].append(row)
    for column in columns[::2]:
        column.sort(key=lambda tool: fmean(levels[tool] or [MAX_NODES]))
    rows = max(map(len, columns))
    places = {
        node: (node[0] * COLUMN_PITCH, HEADING + (row + (rows - len(column)) / 2) * ROW_PITCH)
        for column in columns
        for row, node in enumerate(column)
    }
    lines = []
    for (start, end, fate), count in edges.items():
        if start in places and end in places:
            shift = NODE_HEIGHT / 2 + {"pass": -10, "redact": 0, "block": 10}[fate]
            (x1, y1), (x2, y2) = places[start], places[end]
            x1, y1, y2 = x1 + NODE_WIDTH, y1 + shift, y2 + shift
            x, y = (x1 + x2) / 2, (y1 + y2) / 2
            path = f"M{x1} {y1} C{x} {y1} {x} {y2} {x2} {y2}"
            lines.append({"path": path, "x": x, "y": y, "fate": fate, "count": count})
    return {
        "width": 2 * COLUMN_PITCH + NODE_WIDTH,
        "height": HEADING + rows * ROW_PITCH,
        "pitch": COLUMN_PITCH,
        "box": (NODE_WIDTH, NODE_HEIGHT),
        "nodes": [{"name": node[1], "note": node[2], "x": x, "y": y} for node, (x, y) in places.items()],
        "lines": lines,
        "left_out": len(sizes) - len(places),
    }
