"""What an operator does to the record as evidence: finding what to check it against, and erasing from it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

from console.operator import local_user
from console.services import queries
from console.services.masking import without_names
from infra.keys import Keys
from infra.log import damaged, open_log
from infra.store import Row, Store, checkpoints
from processors.evidence import erasure
from processors.evidence.reading import newest_checkpoints
from schemas import events
from schemas.chain import Checkpoint, Erasures, Signer, Trust
from schemas.config import Config
from schemas.errors import CustomsError
from schemas.log import Topic

KAFKA_SECONDS = 60
PREVIEW_CALLS = 10
CHAINING_SECONDS = 10


def own_trust(config: Config) -> Trust:
    """Trust in the installation's own signing keys."""
    return Trust(Keys(config).public())


def kept_checkpoints(config: Config, trust: Trust, warn: Callable[[str], None]) -> list[Checkpoint]:
    """Each chain's newest checkpoint among those kept outside the store."""
    newest = checkpoints.Newest()

    async def read_topic() -> None:
        async with open_log(config) as log:
            async for entries in log.read(Topic.CHECKPOINTS):
                newest.learn_published(entries, trust)

    for signed in checkpoints.kept_on_disk(config):
        newest.learn(signed, trust)
    if config.kafka:
        try:
            asyncio.run(asyncio.wait_for(read_topic(), KAFKA_SECONDS))
        except (TimeoutError, CustomsError) as error:
            cause = str(error) or f"no answer in {KAFKA_SECONDS} s"
            warn(f"Not compared with the checkpoints kept in Kafka: {cause}")
    if newest.forged:
        warn(f"Ignored {newest.forged} kept checkpoints that no trusted key signed.")
    return list(newest.values())


class Erasure:
    """The removal of a person's bodies, or of some calls': `preview`, then `announce`, then `carry_out`."""

    def __init__(self, config: Config, person: str | None, calls: Sequence[str]) -> None:
        self._config, self.person, self._calls = config, person, calls
        subject: dict[str, Any] = {"person": person} if person else {"calls": calls}
        signer, self._rules = Signer(Keys(config).ring("checkpoint")[0]), Erasures()
        self._signed = signer.sign("erasure", time=events.now(), **subject)
        self._rules.learn(self._signed, own_trust(config))

    def preview(self, store: Store) -> tuple[int, int, list[Row]]:
        """How many bodies and calls it covers, and the latest of those calls. Raises if it names nothing."""
        newest_checkpoints(store, own_trust(self._config))  # the rule must be signed by the store's own key
        person, calls = self.person, self._calls
        query = "SELECT DISTINCT call_id FROM records WHERE call_id IN {calls:Array(String)}"
        for call in sorted({*calls} - {row["call_id"] for row in store.query(query, {"calls": calls})}):
            raise CustomsError(f"no call has the id {call}, so nothing was erased")
        query = "SELECT 1 FROM records WHERE person = {person:String} LIMIT 1"
        if person and not store.value(query, {"person": person}):
            raise CustomsError(
                "that person has no records, so nothing was erased. To erase a data subject's value, find "
                "its calls with `customs audit lineage --value`"
            )
        chosen = [queries.Filter(call_id=call) for call in calls] or [queries.Filter(person=person)]
        pages = (queries.page(store, which, PREVIEW_CALLS) for which in chosen[-PREVIEW_CALLS:])
        latest = [row for page in pages for row in reversed(page) if person in (None, row["person"])]
        total = len(calls) or store.value(
            "SELECT count() FROM calls WHERE person = {p:String}", {"p": person}
        )
        return erasure.covered_bodies(store, self._rules), total, latest

    async def announce(self, bodies: int) -> str:
        """Puts the rule on record, and returns its event's id."""
        from console.services.review import reviewing

        async with reviewing(self._config) as review:
            return await review.erase(self.person or "", self._signed, bodies=bodies, by=local_user())

    def carry_out(self, store: Store, event_id: str) -> None:
        """Returns once no part of the store holds the bodies."""
        # Once the processors have chained the erasure, they store no more of these bodies.
        chained = "SELECT count() FROM records WHERE call_id = {call:String}"
        deadline = time.monotonic() + CHAINING_SECONDS
        while not store.value(chained, {"call": event_id}) and time.monotonic() < deadline:
            time.sleep(0.2)
        erasure.purge(store, self._rules)
        erasure.wait_for_old_parts(store)
        try:
            damaged.discard(self._config.data_dir, time.time())
        except OSError as error:
            raise CustomsError(
                f"{error.filename} may hold the bodies: {error.strerror}. Erase again"
            ) from None
        if left := erasure.covered_bodies(store, self._rules):
            raise CustomsError(f"the erasure is recorded, but {left:,} bodies are still stored. Erase again")

    def names_left(self, store: Store) -> int:
        """How many of the calls have a name or a place in their permanent record, as version 0.1 wrote it."""
        chosen = "person = {person:String}" if self.person else "call_id IN {calls:Array(String)}"
        query = f"SELECT target, reason, count() AS size FROM calls WHERE {chosen} GROUP BY ALL"
        rows = store.stream(query, {"person": self.person or "", "calls": self._calls})
        return sum(row["size"] for row in rows if without_names(row) != row)
