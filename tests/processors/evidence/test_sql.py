"""`customs sql` answers questions, and does nothing else."""

import json
import re

import pytest

from console.output import print_rows
from infra.store import readonly
from schemas.errors import CustomsError
from tests.support.trail import open_trail


@pytest.fixture(scope="module")
def trail(tmp_path_factory):
    with open_trail(tmp_path_factory.mktemp("sql")) as trail:
        trail.calls(2, closing={"decision": "block", "classes": ["email"], "reason": "why"})
        trail.calls(1, "bob")
        (trail.path.parent / "private").write_text("private")
        yield trail


@pytest.mark.parametrize(
    ("query", "answer"),
    [
        ("select count(*) from calls;", 3),
        ("-- a comment; with a semicolon\r\nSELECT COUNT(DISTINCT person) FROM calls /* INTO OUTFILE */", 2),
        ("SELECT person FROM calls WHERE decision IN ('pass') AND time > now() - INTERVAL 1 DAY", "bob"),
        ("WITH mine AS (SELECT * FROM calls WHERE person = 'ada') SELECT count() FROM mine", 2),
        ("SELECT c FROM calls ARRAY JOIN result_classes AS c GROUP BY ALL HAVING count() = 2", "email"),
        ("SELECT count() FROM calls AS c JOIN events AS e ON c.call_id = e.call_id", 6),
        ("SELECT count() FROM lineage_of(person = 'bob')", 1),
        ("SELECT row_number() OVER (PARTITION BY person ORDER BY time) AS n FROM calls ORDER BY n DESC", 2),
        ("SELECT CASE WHEN quantile(0.5)(status) BETWEEN 1 AND 299 THEN 'ok' END FROM calls", "ok"),
        ("SELECT arrayMap(x -> upper(x), ['file(\\'a\\') {b:String} %s'])[1]", "FILE('A') {B:STRING} %S"),
        ("SELECT 1 AS `a b` UNION ALL SELECT 1", 1),
        ("SELECT 'x'::String || toString(2)", "x2"),
    ],
)
def test_queries_run(trail, query, answer):
    [first, *_] = readonly.run(trail.store, query)
    assert next(iter(first.values())) == answer


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("DROP TABLE records", "only one SELECT"),
        ("INSERT INTO erasures SELECT 'x'", "only one SELECT"),
        ("SELECT 1; DROP TABLE records", "Multi-statements"),
        ("SELECT 1) INTO OUTFILE '@/private' TRUNCATE --", "Syntax error"),
        ("SELECT 1 INTO OUTFILE '@/private' TRUNCATE", "only one SELECT"),
        ("SELECT 1 SETTINGS max_execution_time = 0", "SETTINGS"),
        ("SELECT file('@/private')", "function file"),
        ("SELECT `file`('@/private')", "function file"),
        ("SELECT 1 WHERE (SELECT length(file('@/private'))) > 1", "function file"),
        ("SELECT count() OVER (ORDER BY file('@/private'))", "function file"),
        ("SELECT count() OVER w FROM calls WINDOW w AS (ORDER BY file('@/private'))", "WINDOW"),
        ("SELECT sum(1) OVER (ROWS length(file('@/private')) PRECEDING)", "function file"),
        ("SELECT 1 AS n ORDER BY n WITH FILL TO length(file('@/private'))", "function file"),
        ("SELECT 1 FROM calls JOIN spans ON file('@/private') = name", "function file"),
        ("SELECT quantile(length(file('@/private')))(1)", "function file"),
        ("SELECT * APPLY file FROM (SELECT '@/private')", "not allowed"),
        ("SELECT arrayMap(file, ['@/private'])", "function file"),
        ("SELECT * FROM file('@/private', LineAsString)", "table functions"),
        ("SELECT * FROM merge('^bod')", "table functions"),
        ("SELECT * FROM '@/private'", "not one of"),
        ("SELECT * FROM system.parts", "not one of"),
        ("SELECT body FROM bodies", "payloads"),
        ("SELECT body FROM customs.bodies", "not one of"),
        ("WITH bodies AS (SELECT * FROM bodies) SELECT 1", "payloads"),
        ("SELECT ('a', 1, '', '', '') IN bodies", "payloads"),
        ("WITH bodies AS calls SELECT ('a', 1, '', '', '') IN calls", "write IN"),
        ("WITH bodies AS b SELECT ('a', 1, '', '', '') IN b", "write IN"),
        ("SELECT 1 AS `a\nb`", "control characters"),
        ("", "Empty query"),
    ],
)
def test_anything_else_is_refused(trail, query, reason):
    with pytest.raises(CustomsError, match=reason):
        list(readonly.run(trail.store, query.replace("@", str(trail.path.parent))))
    assert (trail.path.parent / "private").read_text() == "private"
    assert trail.store.value("SELECT count() FROM records") == 6


def test_no_view_reads_the_bodies(trail):
    views = trail.store.query(
        "SELECT as_select FROM system.tables WHERE database = 'customs' AND engine = 'View'"
    )
    assert len(views) >= 6
    assert not [view for view in views if re.search(r"\bbodies\b", view["as_select"])]


def test_huge_numbers_bytes_and_blank_letters_are_printed_as_text(capsys):
    print_rows([{"n": 2**127, "hash": b"\x90\xff", "text": "a\u3164\U000e0101"}], ["n"], "jsonl")
    printed = capsys.readouterr().out
    assert printed.isascii()
    assert json.loads(printed) == {"n": 2**127, "hash": "90ff", "text": "a\u3164\U000e0101"}
