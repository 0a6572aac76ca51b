"""One person's timeline, and where a value went."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import Any, Final

from aiohttp import web

from console.services import queries
from console.web.backend import BACKEND
from console.web.render import given_time, link, page
from infra.keys import Keys
from infra.store import Row

TIMELINE_CALLS: Final = 200
RECENT_CALLS: Final = 500
SHOWN_SIGHTINGS: Final = 200
MAX_NODES: Final = 12  # in each column of the picture

# The picture's geometry, in its own units.
NODE_WIDTH, NODE_HEIGHT, COLUMN_PITCH, ROW_PITCH, HEADING = 220, 44, 370, 60, 30

routes = web.RouteTableDef()


@routes.get("/lineage")
async def timeline(request: web.Request) -> web.Response:
    backend, query = request.app[BACKEND], request.query
    if not (person := query.get("person")):
        people = await backend.query(
            f"""SELECT person, max(person_name) AS name, max(time) AS latest FROM (
                SELECT person, person_name, time FROM summaries ORDER BY call_id DESC LIMIT {RECENT_CALLS})
            WHERE person != '' GROUP BY person ORDER BY latest DESC LIMIT 12"""
        )
        return page(request, "lineage", people=people)
    which = queries.Filter(given_time(query, "since"), given_time(query, "until"), person=person)
    calls = await backend.query(
        f"""SELECT * FROM lineage_of(person = {{person:String}}) WHERE {which.sql}
        ORDER BY time DESC, call_id DESC LIMIT {TIMELINE_CALLS + 1}""",
        **which.parameters,
    )
    more = calls.pop() if len(calls) > TIMELINE_CALLS else None
    turns = defaultdict(list)  # an agent's turns may run side by side
    for call in calls:
        turns[call["decision_id"], call["agent"]].append(call)
    return page(
        request,
        "lineage",
        person=person,
        turns=[turn[::-1] for turn in turns.values()],
        older=more and link("/lineage", query, until=more["time"]),
    )


@routes.post("/lineage")
async def follow_value(request: web.Request) -> web.Response:
    """Shows where a value went. It is posted, so that it is in no URL, history or proxy's log."""
    backend, value = request.app[BACKEND], str((await request.post()).get("value", "")).strip()
    keys = Keys(backend.config).ring("fingerprint")
    sightings = await backend.ask(queries.flows, keys, value, queries.Filter())
    return page(
        request,
        "lineage",
        searched=True,
        total=len(sightings),
        capped=len(sightings) == queries.MAX_SIGHTINGS,
        sightings=sightings[::-1][:SHOWN_SIGHTINGS],
        picture=picture(sightings),
    )


def picture(sightings: list[Row]) -> dict[str, Any]:
    """Three columns: the tools that returned the value, the agents, and the tools that it was sent to."""
    edges: Counter[tuple[tuple[Any, ...], tuple[Any, ...], str]] = Counter()
    sizes: Counter[tuple[Any, ...]] = Counter()
    for seen in sightings:
        sent = seen["direction"] == "sent"
        agent = (1, seen["agent"], "agent")
        tool = (2 if sent else 0, seen["target"] or seen["method"], seen["route"])
        stopped = seen["outcome"] == "not_forwarded" if sent else seen["decision"] == "block"
        fate = "block" if stopped else "pass" if seen["action"] == "pass" else "redact"
        # A pseudonym in the arguments is opened, so the server gets the real value.
        fate = "pass" if sent and not stopped and seen["action"] == "pseudonymize" else fate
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
