import pytest

from infra.keys import Keys
from processors.stages.guard import Guard
from schemas.alerts import Alert
from schemas.config import Config
from schemas.control import Control
from schemas.log import Entry, Topic
from tests.support.stages import context

PIN = ("pin", "crm", "search", "")
OLD, NEW = Control(PIN, 1, {"digest": "old"}), Control(PIN, 2, {"digest": "new"})
OTHER = Control(("suspension", "bot"), 3, {"active": False})


@pytest.fixture
def watch(tmp_path):
    keys = Keys(Config(data_dir=tmp_path))

    def entry(offset, item):
        key, value = (item.key, item) if isinstance(item, Control) else item
        return Entry(
            "control/0",
            offset,
            value.encode(keys.ring("control")) if isinstance(value, Control) else value,
            key,
        )

    def run(*items, known=(), start=0):
        """The alerts and the repairs of a guard whose place in the topic is `start`."""
        topic = [entry(*pair) for pair in enumerate(items)]
        guard = Guard(context(Config(data_dir=tmp_path), read=lambda _: topic))
        guard.context.control.put(*known)
        sent = [*(guard.process(topic[start:]) if topic[start:] else ()), *guard.tick()]
        alerts = [Alert.decode(each.value).rule for each in sent if each.topic is Topic.SECURITY_ALERTS]
        return alerts, [
            Control.decode(each.value, keys.ring("control")) for each in sent if each.topic is Topic.CONTROL
        ]

    return run


def test_ordinary_history_raises_nothing(watch):
    sights = Control(PIN, -5, {"digest": "a"}), Control(PIN, -9, {"digest": "b"})
    assert watch(sights[0], OLD, sights[1], NEW, NEW, OTHER, known=[NEW]) == ([], [])


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize(
    ("bad", "rule"),
    [
        ((NEW.key, Control(PIN, 9, {}).encode([b"k" * 32])), "control.forged"),
        ((NEW.key, b""), "control.tombstone"),
        (OLD, "control.stale"),
        ((NEW.key, OTHER), "control.forged"),
    ],
)
def test_a_bad_message_raises_an_alert_and_the_good_one_is_put_back(watch, bad, rule, start):
    assert watch(NEW, bad, start=start) == ([rule], [NEW])


def test_nothing_is_said_or_repaired_twice(watch):
    assert watch(NEW, OLD, NEW, start=2) == ([], [])


def test_what_an_emptied_topic_lacks_is_put_back(watch):
    assert watch(known=[NEW, OTHER]) == ([], [NEW, OTHER])
