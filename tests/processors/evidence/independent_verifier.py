"""A verifier written from docs/format.md alone. It must import nothing of Customs."""

import base64
import json
import time
from hashlib import sha256


def verify(lines, keys, kept=()):
    """Returns the time up to which the record is complete, or None for one person. Asserts otherwise."""
    keys = {sha256(key.public_bytes_raw()).hexdigest()[:16]: key for key in keys}

    def once(members):
        assert len(dict(members)) == len(members)
        return dict(members)

    def opened(line):
        assert line["key"] in keys and len(line) == 3
        text = line["statement"].encode()
        keys[line["key"]].verify(base64.b64decode(line["signature"]), b"customs-statement-1\n" + text)
        claims = json.loads(text)
        assert claims["v"] == 1
        return claims

    header, *rest = (json.loads(line, object_pairs_hook=once) for line in lines)
    header = opened(header)  # 1
    assert header["type"] == "bundle"
    person, since, until = header["person"], header["since"], header["until"]
    erasures, heads, ends, shown, links = [], {}, {}, dict.fromkeys(header["chains"], 0), {}
    for line in rest:
        if "statement" in line:
            claims = opened(line)  # 2
            if claims["type"] == "erasure":
                erasures.append(claims)
                continue
            chain, place = claims["chain"], (claims["seq"], bytes.fromhex(claims["link"]))
            if chain not in heads:  # 3
                old = claims["role"] == "anchor" and claims["time"] <= (time.time() - 184 * 86400) * 1e6
                assert old or person is not None or (since is not None and claims["time"] <= since)
                heads[chain] = place
            elif person is not None and chain in ends and place[0] > heads[chain][0]:
                heads[chain] = place
            assert heads[chain] == place  # 6
            ends[chain], links[chain, place[0]] = claims, place[1]
            continue
        chain, seq = line["chain"], line["seq"]
        assert chain in header["chains"]
        assert set(line) - {"chain", "seq"} in ({"digest"}, {"hash", "record"}, {"hash", "record", "body"})
        digest = (
            bytes.fromhex(line["digest"]) if "digest" in line else sha256(line["record"].encode()).digest()
        )
        if chain not in heads:  # 3
            source = header["chains"][chain]["source"].encode()
            assert sha256(b"customs-chain-1\n" + seq.to_bytes(8) + digest + source).hexdigest()[:32] == chain
            heads[chain] = (seq - 1, bytes(32))
        assert seq == heads[chain][0] + 1  # 4
        link = sha256(b"customs-link-1\n" + heads[chain][1] + bytes.fromhex(chain) + seq.to_bytes(8) + digest)
        heads[chain], links[chain, seq] = (seq, link.digest()), link.digest()
        ends.pop(chain, None)
        if "digest" in line:
            assert (person, since, until) != (None, None, None)  # 7
            continue
        assert line["hash"] == link.hexdigest()
        record = json.loads(line["record"])
        if person is None:  # 7
            assert seq == header["chains"][chain]["from"] + shown[chain]
        else:
            assert record.get("person") == person
        shown[chain] += 1
        if "body" in line:  # 5
            assert sha256(line["body"].encode()).hexdigest() == record.get("body")
        elif header["bodies"] and "body" in record:
            began = int(record["call"][:12], 16)
            assert any(
                record["call"] in rule["calls"]
                if "calls" in rule
                else rule["person"] == record.get("person") and began <= rule["time"] // 1000
                for rule in erasures
            )
    assert set(ends) == set(header["chains"])  # 7
    for chain, promised in header["chains"].items():
        assert (ends[chain]["seq"], shown[chain]) == (promised["end"], promised["records"])
        assert person is not None or set(ends[chain]["chains"]) <= set(ends)
    for mine in (opened(json.loads(line)) for line in kept):  # 8
        link = bytes.fromhex(mine["link"])
        assert links.get((mine["chain"], mine["seq"]), link) == link
        if person is None and (until is None or mine["time"] <= until):
            assert mine["chain"] in ends and ends[mine["chain"]]["seq"] >= mine["seq"]
    if person is None:  # 9
        growing = [end["time"] for end in ends.values() if end["role"] != "final"]
        complete = min(growing) if growing else max(end["time"] for end in ends.values())
        return min(complete, until or complete)
    return None
