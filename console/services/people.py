"""Finds people by what an operator types: an id or a display name."""

from typing import Final

from infra.store import Row, Store
from schemas.errors import ConfigError

MAX_NAMESAKES: Final = 100
RECENT_CALLS: Final = 20_000


def called(store: Store, text: str) -> list[str]:
    """The ids of those whose id or display name this is, ignoring letter case and outer spaces."""
    query = f"""WITH lowerUTF8({{text:String}}) AS wanted SELECT DISTINCT person FROM summaries
        WHERE lowerUTF8(trimBoth(person)) = wanted OR lowerUTF8(trimBoth(person_name)) = wanted
        LIMIT {MAX_NAMESAKES}"""
    return sorted(row["person"] for row in store.query(query, {"text": text.strip()})) if text.strip() else []


def one(store: Store, text: str) -> str | None:
    """The id of the one person meant, or None if nobody of that name has made a call."""
    return only(called(store, text), text)


def only(found: list[str], text: str) -> str | None:
    """The one of these ids that the text means. An exact id wins; namesakes are refused."""
    exact = [person for person in (text, text.strip()) if person in found]
    if len(found) > 1 and not exact:
        raise ConfigError(f"several people are called {text.strip()}; give one id of {', '.join(found)}")
    return next(iter(exact or found), None)


def latest(store: Store, limit: int, part: str = "") -> list[Row]:
    """People with their display `name`, the `latest` first: recent ones, or all whose names hold `part`."""
    source = f"SELECT person, person_name, time FROM summaries ORDER BY call_id DESC LIMIT {RECENT_CALLS}"
    if part:
        source = """SELECT person, person_name, time FROM summaries
            WHERE position(lowerUTF8(person), wanted) > 0 OR position(lowerUTF8(person_name), wanted) > 0"""
    query = f"""WITH lowerUTF8({{part:String}}) AS wanted
        SELECT person, max(person_name) AS name, max(time) AS latest FROM ({source})
        WHERE person != '' GROUP BY person ORDER BY latest DESC LIMIT {limit:d}"""
    return store.query(query, {"part": part})
