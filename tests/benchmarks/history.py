"""Fills a store with a month of calls, quickly: ClickHouse writes the records and Python only links them.

    python -m tests.benchmarks.history FOLDER --calls 10000000

The chains are real and signed. There are no bodies, so verify with --no-bodies. Each of 10,000 people has
turns spread evenly over the month, which is the worst case for lineage; a turn is a span and three calls.
Each blocked call has an alert, and each email address found is one of 10,000 in the fingerprint index.
"""

import argparse
import sys
import time
from pathlib import Path

from detectors import fingerprint
from infra.config_file import load_config
from infra.keys import Keys
from infra.store import checkpoints, open_store
from schemas import chain, events

CHAINS, PEOPLE, DAYS = 4, 10_000, 30
TURN_CALLS, TURN_RECORDS = 3, 7
BATCH = 128 * chain.CHECKPOINT_RECORDS

RECORDS = f"""
WITH
    intDiv(seq, {TURN_RECORDS}) * {CHAINS} + {{lane:UInt8}} AS turn,
    seq % {TURN_RECORDS} AS place,
    turn * 4 + intDiv(place + 1, 2) AS serial,
    intHash64(serial) AS dice,
    {{start:Int64}} + toInt64(serial * {{step:Float64}}) AS began,
    200 + dice % 90000 AS took,
    ['crm', 'billing', 'docs', 'github', 'mail', 'warehouse'][1 + dice % 6] AS route,
    multiIf(dice % 101 < 4, 'block', dice % 101 < 30, 'redact', 'pass') AS decision,
    lower(hex(sipHash128(turn))) AS trace
SELECT
    seq,
    lower(concat(leftPad(hex(intDiv(began, 1000)), 12, '0'), 'ac47c6a3799f', leftPad(hex(serial), 8, '0')))
        AS call_id,
    multiIf(place = 0, 'model', place % 2 = 1, 'call', 'close') AS kind,
    concat('person-', toString(intHash64(turn) % {PEOPLE // CHAINS} * {CHAINS} + {{lane:UInt8}})) AS person,
    concat(
        '{{"v":1,"call":"', call_id, '","kind":"', kind, '","n":', toString(kind = 'close'),
        ',"time":', toString(began + if(kind = 'close', took, 0)), ',"person":"', person,
        '","issuer":"https://id.example.com","agent":"agent-', toString(intHash32(turn) % 20),
        '","trace_id":"', trace, '","span_id":"', left(trace, 16), '",',
        if(kind = 'model', '"method":"chat","target":"a-model"', concat(
            '"route":"', route, '","server":"https://mcp.example.com/', route,
            '/mcp","method":"tools/call","target":"tool_', toString(intDiv(dice, 6) % 50),
            '","protocol_version":"2026-07-28","policy_version":"3f1c9a7be02d4c58"')),
        if(kind = 'call', concat(',"decision":"pass","grant":"routes.', route, '.agents"'), ''),
        if(kind = 'close', concat(
            ',"outcome":"ok","status":200,"duration_us":', toString(took), ',"decision":"', decision, '"',
            if(decision = 'pass', '', concat(
                ',"step":"results","rule":"results.', decision, '","reason":"the result holds personal data"',
                ',"classes":', ['["email"]', '["email","phone"]', '["secret"]'][1 + dice % 3]))), ''),
        ',"size":', toString(dice % 4000), ',"body":"', lower(hex(SHA256(toString(turn * 8 + place)))), '"}}'
    ) AS record
FROM """


def fill(config, store, calls):
    signer = chain.Signer(Keys(config).ring("checkpoint")[0])
    turns = -(-calls // TURN_CALLS // CHAINS)
    span, length = DAYS * chain.DAY_US, turns * TURN_RECORDS
    shared = {"start": events.now() - span, "step": span / (turns * CHAINS * 4)}
    sources = [f"customs.events/{lane}" for lane in range(CHAINS)]

    def digests(lane, low, high):
        positions = f"(SELECT {low} + number AS seq FROM numbers({high - low}))"
        query = f"SELECT SHA256(record) AS digest FROM ({RECORDS} {positions} ORDER BY seq)"
        return (
            digest for block in store.blocks(query, {**shared, "lane": lane}) for digest in block["digest"]
        )

    names = [chain.chain_id(source, 0, *digests(lane, 0, 1)) for lane, source in enumerate(sources)]
    heads = [chain.GENESIS] * CHAINS
    store.command("CREATE TABLE IF NOT EXISTS links (seq UInt64, hash FixedString(32)) ENGINE = Memory")
    for low in range(0, length, BATCH):
        high = min(low + BATCH, length)
        for lane, name in enumerate(names):
            identity, links, signed = bytes.fromhex(name), [], []
            for seq, digest in enumerate(digests(lane, low, high), low):
                heads[lane] = chain.link(heads[lane], identity, seq, digest)
                links.append(heads[lane])
                if (seq + 1) % chain.CHECKPOINT_RECORDS == 0 or seq == length - 1:
                    claims = {"chain": name, "source": sources[lane], "first": 0, "chains": sorted(names)}
                    claims |= {"seq": seq, "link": heads[lane].hex(), "role": "head"}
                    signed_at = shared["start"] + span * (seq + 1) // length
                    signed.append(chain.Checkpoint.issue(signer, **claims, time=signed_at))
            store.command("TRUNCATE TABLE links")
            store.insert("links", {"seq": list(range(low, high)), "hash": links})
            generated = RECORDS.replace("SELECT\n    seq,", f"SELECT '{name}', seq, hash,") + "links"
            insert = f"INSERT INTO records (chain, seq, hash, call_id, kind, person, record) {generated}"
            store.command(insert, {**shared, "lane": lane})
            checkpoints.save(store, signed)
        print(f"{high * CHAINS:,} of {length * CHAINS:,} records", file=sys.stderr)
    store.command("DROP TABLE links")


def add_sightings_and_alerts(config, store):
    key = Keys(config).ring("fingerprint")[0]
    prints = "".join(fingerprint(key, f"subject-{number}@example.com") for number in range(PEOPLE))
    store.command(
        f"""INSERT INTO fingerprints
        SELECT unhex(substring({{prints:String}}, 1 + 16 * (cityHash64(call_id) % {PEOPLE}), 16)),
            chain, seq + 1, 'email', 'redact', call_id, person
        FROM calls WHERE has(result_classes, 'email')""",
        {"prints": prints},
    )
    store.command(
        """INSERT INTO alerts
        SELECT lower(hex(sipHash128(call_id))), rule, ['low', 'medium', 'high'][1 + seq % 3],
            'A result was withheld', reason, 'security', person, agent, route, target, result_classes,
            [call_id], 1, time, time, ''
        FROM calls WHERE decision = 'block'"""
    )


def let_merges_finish(store):
    """A month that really passed would have given ClickHouse the time."""
    unmerged = """SELECT count() - uniqExact(partition) FROM system.parts
        WHERE active AND database = currentDatabase() AND table = 'summaries'"""
    while store.value(unmerged):
        time.sleep(5)


def configuration(folder):
    folder.mkdir(parents=True, exist_ok=True)
    if not (path := folder / "customs.yaml").exists():
        path.write_text("{}")
    return load_config(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--calls", type=int, default=10_000_000)
    options = parser.parse_args()
    config = configuration(options.folder)
    with open_store(config, serve=True) as store:
        fill(config, store, options.calls)
        add_sightings_and_alerts(config, store)
        let_merges_finish(store)
