"""Alerts, version 1: Detection Findings (class 2004) of OCSF 1.3.

An alert is published when its group begins, and again under the same id as its count grows. A reader keeps,
for each id, the one with the highest count.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from hashlib import sha256
from typing import Annotated, Any, Final, Literal, cast, get_args

import orjson
from pydantic import Field, TypeAdapter
from typing_extensions import TypedDict

from schemas import events
from schemas.log import Entry, Outgoing, Topic

VERSION: Final = 1
OCSF_VERSION: Final = "1.3.0"
RETENTION_DAYS: Final = 30  # in the log; the store keeps them longer
MAX_CALL_IDS: Final = 20
TOPICS: Final = (Topic.SECURITY_ALERTS, Topic.PIPELINE_ALERTS)

# In the order of OCSF's severity_id, from 1.
Severity = Literal["informational", "low", "medium", "high", "critical"]
SEVERITIES: Final[tuple[Severity, ...]] = get_args(Severity)

# A refusal's alert takes the name of the rule that refused. An exact entry wins over its family's.
RULES: Final[dict[str, tuple[Severity, str]]] = {
    "trifecta": ("critical", "An agent read untrusted content and private data, then called outside"),
    "flow": ("medium", "A value from one server's result was passed to another server"),
    "finding.injection": ("high", "Injected instructions were found"),
    "finding.secret": ("high", "A secret was found"),
    "finding.masked": ("low", "Data was masked"),
    "deep.missed": ("medium", "The deep tier found what the inline tier let through"),
    "definition.changed": ("medium", "A tool's definition changed, and needs review"),
    "definition.pending": ("low", "A new tool needs review"),
    "definition.poisoned": ("high", "A tool's definition holds injected instructions"),
    "definition.imitation": ("high", "A tool imitates, or gives orders about, another route's tool"),
    "control.forged": ("critical", "A forged control message was ignored"),
    "control.tombstone": ("critical", "An attempt to delete a control message was ignored"),
    "control.stale": ("medium", "An outdated control message was ignored"),
    "audit.*": ("high", "A call was refused because it could not be recorded"),
    "gateway.*": ("high", "A call failed inside the gateway"),
    "handle.foreign": ("high", "A caller presented someone else's sealed value"),
    "handle.*": ("medium", "A caller presented an invalid sealed value"),
    "arguments.secret": ("high", "A call was blocked for a secret in its arguments"),
    "arguments.*": ("medium", "A call was blocked for its arguments"),
    "results.*": ("medium", "A result was withheld"),
    "launch.*": ("high", "A stdio server was refused"),
    "header.*": ("medium", "A request was refused for its headers"),
    "origin.*": ("medium", "A request came from a foreign origin"),
    "host.*": ("medium", "A request named a foreign host"),
    "identity.*": ("medium", "A token named no person"),
    "agent.*": ("medium", "An agent was refused"),
    "tool.*": ("medium", "A tool was refused"),
    "resource.*": ("medium", "A resource was refused"),
    "prompt.*": ("medium", "A prompt was refused"),
    "approval.required": ("medium", "A call waits for approval"),
    "approval.*": ("informational", "A call that a person had denied was repeated"),
    "connection.*": ("informational", "A call needed a person's own account"),
    "state.*": ("high", "A call was refused because the shared state is away"),
    "scope.*": ("low", "A token lacked a scope"),
    "group.*": ("medium", "A person lacked a group"),
    "role.*": ("medium", "A person lacked a role"),
    "token.*": ("low", "A request had no valid token"),
    "version.*": ("low", "A request was refused for its protocol version"),
    "request.*": ("low", "A request was malformed"),
    "method.*": ("low", "A method was refused"),
    "limit.*": ("low", "A message passed a limit"),
    "rate.*": ("low", "A rate limit was reached"),
    "upstream.*": ("low", "A call failed at its server"),
}


def describe(rule: str) -> tuple[Severity, str]:
    """The severity and the title of a rule's alerts."""
    return RULES.get(rule) or RULES.get(f"{rule.partition('.')[0]}.*") or ("medium", "A call was blocked")


_CREATE, _UPDATE = 1, 2
_Milliseconds = Annotated[int, Field(ge=0, lt=2**32 * 1000)]


class Product(TypedDict):
    name: str
    vendor_name: str


PRODUCT: Final[Product] = {"name": "Customs", "vendor_name": "Customs"}


class Metadata(TypedDict):
    version: str
    product: Product


class Analytic(TypedDict):
    name: str
    type_id: Literal[1]  # a rule


class FindingInfo(TypedDict):
    uid: str
    title: str
    analytic: Analytic
    first_seen_time: _Milliseconds
    last_seen_time: _Milliseconds


class Particulars(TypedDict):
    """What OCSF has no attribute for. A name that does not apply is empty."""

    v: Literal[1]
    kind: Literal["security", "pipeline"]
    person: str
    agent: str
    route: str
    target: str
    classes: tuple[str, ...]
    call_ids: tuple[str, ...]


_UNMAPPED: Final = [name for name in Particulars.__annotations__ if name != "v"]


class DetectionFinding(TypedDict):
    """The value on the alert topics. Times are milliseconds since the epoch."""

    category_uid: Literal[2]
    class_uid: Literal[2004]
    class_name: str
    activity_id: int
    type_uid: int
    severity_id: Annotated[int, Field(ge=1, le=len(SEVERITIES))]
    severity: str
    time: int
    count: Annotated[int, Field(ge=0, lt=2**63)]
    message: str
    metadata: Metadata
    finding_info: FindingInfo
    unmapped: Particulars


def alert_id(*identity: object) -> str:
    """The same for the same facts, so that a replay or a second worker raises no second alert."""
    return sha256(orjson.dumps(identity)).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class Alert:
    id: str
    rule: str
    severity: Severity
    title: str
    message: str = ""
    kind: Literal["security", "pipeline"] = "security"
    person: str = ""
    agent: str = ""
    route: str = ""
    target: str = ""
    classes: tuple[str, ...] = ()
    call_ids: tuple[str, ...] = ()  # the group's first few
    count: int = 1
    time: int = field(default_factory=events.now)  # of the first event, in microseconds
    last_time: int = 0  # of the latest, when there are several

    def finding(self) -> DetectionFinding:
        activity = _UPDATE if self.last_time else _CREATE
        last = max(self.time, self.last_time) // 1000
        return {
            "category_uid": 2,
            "class_uid": 2004,
            "class_name": "Detection Finding",
            "activity_id": activity,
            "type_uid": 2004 * 100 + activity,
            "severity_id": SEVERITIES.index(self.severity) + 1,
            "severity": self.severity.capitalize(),
            "time": last,
            "count": self.count,
            "message": self.message,
            "metadata": {"version": OCSF_VERSION, "product": PRODUCT},
            "finding_info": {
                "uid": self.id,
                "title": self.title,
                "analytic": {"name": self.rule, "type_id": 1},
                "first_seen_time": self.time // 1000,
                "last_seen_time": last,
            },
            "unmapped": cast(Particulars, {"v": VERSION} | {name: getattr(self, name) for name in _UNMAPPED}),
        }

    def outgoing(self) -> Outgoing:
        return Outgoing(Topic(f"alerts.{self.kind}"), self.id, orjson.dumps(self.finding()))

    @classmethod
    def decode(cls, value: bytes) -> "Alert":
        """Raises ValueError for anything else."""
        finding = _validator().validate_json(value)
        info = finding["finding_info"]
        return cls(
            id=info["uid"],
            rule=info["analytic"]["name"],
            severity=SEVERITIES[finding["severity_id"] - 1],
            title=info["title"],
            message=finding["message"],
            count=finding["count"],
            time=info["first_seen_time"] * 1000,
            last_time=info["last_seen_time"] * 1000 if finding["activity_id"] == _UPDATE else 0,
            **{name: finding["unmapped"][name] for name in _UNMAPPED},  # type: ignore[literal-required]
        )

    def row(self) -> dict[str, Any]:
        """Flat, as `customs alerts` prints it and the store keeps it."""
        row = {name: getattr(self, name) for name in self.__dataclass_fields__}
        times = {"time": self.time, "last_time": max(self.time, self.last_time)}
        return row | {name: datetime.fromtimestamp(time / 1e6, UTC) for name, time in times.items()}


def latest(entries: Iterable[Entry], known: dict[str, Alert] | None = None) -> dict[str, Alert]:
    """For each id, the alert with the highest count, added to `known`. Other values are left out."""
    alerts = {} if known is None else known
    for entry in entries:
        with suppress(ValueError):
            alert = Alert.decode(entry.value)
            alerts[alert.id] = max(alerts.get(alert.id, alert), alert, key=lambda each: each.count)
    return alerts


def pipeline_alert(
    rule: str, title: str, message: str, *identity: object, severity: Severity = "high"
) -> Outgoing:
    """An alert about the pipeline itself. Equal rules and identities are one alert."""
    return Alert(alert_id(rule, *identity), rule, severity, title, message, "pipeline").outgoing()


@cache
def _validator() -> TypeAdapter[DetectionFinding]:
    return TypeAdapter(DetectionFinding)
