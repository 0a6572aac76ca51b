"""One contract for both kinds of shared state."""

import asyncio
import contextlib

import pytest

import infra.state
from infra.state import NOTICES, State, StateUnavailable
from schemas.config import Config
from tests.support.clock import MovableClock


@pytest.fixture(params=["sqlite", "postgres"])
def config(request, tmp_path):
    if request.param == "sqlite":
        return Config(data_dir=tmp_path)
    return Config(data_dir=tmp_path, state={"url": request.getfixturevalue("postgres").new_database()})


@pytest.fixture
def clock():
    return MovableClock()


@pytest.fixture
async def replicas(config, clock):
    states = [State(config, clock) for _ in range(3)]
    yield states
    await asyncio.gather(*(state.aclose() for state in states))


async def test_a_swap_needs_the_value_that_is_there(replicas):
    one, two, _ = replicas
    assert await one.get("k") is None and not await one.swap("k", b"absent", b"x")
    assert await one.swap("k", None, b"\x00\xff") and not await two.swap("k", None, b"second")
    assert not await two.swap("k", b"other", None) and await two.get("k") == b"\x00\xff"
    assert await two.swap("k", b"\x00\xff", b"new", notice="changed") and await one.get("k") == b"new"
    assert list(await one.scan(NOTICES)) == [NOTICES + "changed"]
    assert await one.swap("k", b"new", None) and await two.get("k") is None


async def test_what_has_expired_is_gone_and_its_key_is_free(replicas, clock):
    state = replicas[0]
    await state.put("a/brief", b"1", 10)
    await state.put("a/lasting", b"2")
    clock.advance(11)
    assert await state.scan("a/") == await state.get_all(["a/brief", "a/lasting"]) == {"a/lasting": b"2"}
    assert not await state.swap("a/brief", b"1", b"3")
    assert await state.add_all({"a/brief": b"4", "a/lasting": b"5"}, 10) == 1
    clock.advance(11)
    await state.sweep()
    clock.advance(-11)
    assert await state.scan("a/") == {"a/lasting": b"2"}


async def test_a_prefix_is_literal_and_many_keys_go_at_once(replicas):
    state, many = replicas[0], {f"a_/{n}": b"x" for n in range(1000)}
    assert await state.add_all(many | {"ab/1": b"y", "A_/1": b"y"}) == 1002
    assert await state.scan("a_/") == await state.get_all(list(many)) == many
    await state.clear("a_/")
    assert set(await state.scan("")) == {"ab/1", "A_/1"}


async def test_racing_replicas_migrate_once_and_lose_no_update(replicas):
    async def add_one(state):
        while not await state.swap("n", old := await state.get("n"), b"%d" % (int(old or 0) + 1)):
            pass

    await asyncio.gather(*(add_one(state) for state in replicas * 10))
    assert await replicas[0].get("n") == b"30"


async def test_a_migration_keeps_the_rows_and_an_older_program_refuses_its_result(replicas, monkeypatch):
    old, new, old_again = replicas
    await old.put("k", b"kept")
    with monkeypatch.context() as patch:
        patch.setattr(infra.state, "MIGRATIONS", (*infra.state.MIGRATIONS, ("CREATE TABLE later (n INT)",)))
        assert await new.get("k") == b"kept"
    with pytest.raises(StateUnavailable, match="newer than this program"):
        await old_again.get("k")


async def test_postgres_comes_back_after_an_outage_and_from_a_dump(postgres):
    url, restored = postgres.new_database(), postgres.new_database()
    async with contextlib.aclosing(State(Config(state={"url": url}))) as state:
        await state.put("k", b"kept")
        with postgres.away(), pytest.raises(StateUnavailable) as raised:
            await state.get("k")
        assert postgres.password not in str(raised.value) and await state.get("k") == b"kept"
    postgres.tool("psql", restored, input=postgres.tool("pg_dump", url).stdout)
    async with contextlib.aclosing(State(Config(state={"url": restored}))) as state:
        assert await state.get("k") == b"kept"
