"""Settings of alerts and of the rules that raise them."""

import base64
from fnmatch import fnmatchcase
from typing import Annotated, Any, Final, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, StringConstraints, model_validator

from schemas.alerts import RULES, Severity
from schemas.config.base import AnyCase, ClientTls, HttpsUrl, OneOrMore, Section, is_loopback, one_line


def _known(glob: str) -> str:
    family = glob.partition(".")[0]
    if not any(fnmatchcase(rule, glob) or rule == f"{family}.*" for rule in RULES):
        raise ValueError(f"matches no alert rule. The rules are {', '.join(RULES)}")
    return glob


def signing_key(secret: SecretStr) -> bytes:
    text = secret.get_secret_value()
    try:
        return base64.b64decode(text[6:], validate=True) if text.startswith("whsec_") else text.encode()
    except ValueError:
        raise ValueError("what follows whsec_ must be Base64") from None


def _decodable(secret: SecretStr) -> SecretStr:
    signing_key(secret)
    return secret


SigningSecret = Annotated[SecretStr, Field(min_length=16), AfterValidator(_decodable)]
HeaderValue = Annotated[SecretStr, one_line(ascii_only=True)]


class Webhook(Section):
    """Receives each alert as a POST, signed in the manner of Standard Webhooks."""

    url: HttpsUrl
    """Redirects are not followed."""
    secret: SigningSecret
    """The signing key. After `whsec_`, it is read as Base64."""
    min_severity: Annotated[Severity, AnyCase] = "medium"
    """Lesser alerts are not sent."""
    tls: ClientTls | None = None


SinkType = Literal["slack", "teams", "pagerduty", "splunk", "syslog", "webhook"]
PAGERDUTY_URL: Final = "https://events.pagerduty.com/v2/enqueue"
# The keys that only some types take.
_TAKEN_BY: Final = {
    "token": ("splunk",),
    "index": ("splunk",),
    "routing_key": ("pagerduty",),
    "secret": ("webhook",),
    "calls": ("splunk", "syslog", "webhook"),
    "headers": ("slack", "teams", "pagerduty", "splunk", "webhook"),
}


class Sink(Section):
    """A tool that receives alerts."""

    type: Annotated[SinkType, AnyCase]
    """The format that it takes. `splunk` is the HTTP Event Collector, and `teams` a Workflows webhook."""
    url: SecretStr
    """For `syslog`, `tls://HOST:PORT` or `tcp://HOST:PORT`. `pagerduty` needs one only outside the US."""
    name: str | None = Field(None, pattern=r"^[A-Za-z0-9_-]{1,40}$")
    """Its place in the log is kept under this. Absent: its type, then `-2` and so on for further ones."""
    min_severity: Annotated[Severity, AnyCase] = "medium"
    """Lesser alerts are not sent."""
    calls: bool = False
    """Also send every audit row, as OCSF API Activity. For `splunk`, `syslog` and `webhook`."""
    token: HeaderValue | None = None
    """For `splunk`."""
    index: str | None = None
    """For `splunk`. Absent: the token's own."""
    routing_key: SecretStr | None = None
    """For `pagerduty`: the integration's key."""
    secret: SigningSecret | None = None
    """For `webhook`: sign each request, as `alerts.webhook` does."""
    headers: dict[Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]+$")], HeaderValue] = {}
    """Added to each request."""
    tls: ClientTls | None = None

    @model_validator(mode="before")
    @classmethod
    def _usual_url(cls, value: Any) -> Any:
        pagerduty = isinstance(value, dict) and str(value.get("type")).lower() == "pagerduty"
        return {"url": PAGERDUTY_URL, **value} if pagerduty else value

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        for key, types in _TAKEN_BY.items():
            if getattr(self, key) and self.type not in types:
                raise ValueError(f"{key} is only for {', '.join(types)}")
            if key in ("token", "routing_key") and self.type in types and not getattr(self, key):
                raise ValueError(f"{self.type} needs a {key}")
        try:
            url = urlsplit(self.url.get_secret_value())
            local, port = is_loopback(url.hostname or ""), url.port
        except ValueError:  # its text may quote a secret
            raise ValueError("url is not a URL") from None
        if self.type == "syslog" and not (url.scheme in ("tls", "tcp") and url.hostname and port):
            raise ValueError("url must be tls://HOST:PORT or tcp://HOST:PORT; UDP would lose messages")
        private = url.scheme == "https" or (url.scheme == "http" and local)
        if self.type != "syslog" and not (url.hostname and private):
            raise ValueError("url must use https, except on loopback")
        if self.type == "syslog" and self.tls and url.scheme != "tls":
            raise ValueError("tls is set, so url must start with tls://")
        return self


class Response(Section):
    """What happens by itself when an alert is raised."""

    rules: Annotated[list[Annotated[str, AnyCase, AfterValidator(_known)]], OneOrMore] = Field(min_length=1)
    """Alert rules, as globs."""
    action: Annotated[Literal["quarantine", "suspend"], AnyCase]
    """Quarantine the alert's tool, or suspend its agent, until an operator lifts it."""
    after: int = Field(1, ge=1)
    """The count that the alert must reach."""


class Alerts(Section):
    """Where alerts go, and what they may do."""

    group_seconds: float = Field(3600, gt=0)
    """For this long after an alert, equal events add to its count instead of raising another."""
    memory_seconds: float = Field(3600, gt=0)
    """How long the trifecta and flow rules remember what an agent has read."""
    sinks: list[Sink] = []
    """The tools that receive alerts."""
    webhook: Webhook | None = None
    responses: list[Response] = []
    """Absent: alerts change nothing."""

    def named_sinks(self) -> dict[str, Sink]:
        """`webhook` is among them, as `alerts.webhook`."""
        named = {}
        for number, sink in enumerate(self.sinks):
            nth = 1 + sum(not each.name and each.type == sink.type for each in self.sinks[:number])
            named[sink.name or (sink.type if nth == 1 else f"{sink.type}-{nth}")] = sink
        if hook := self.webhook:
            url, secret, least = SecretStr(hook.url), hook.secret, hook.min_severity
            named["alerts.webhook"] = Sink(
                type="webhook", url=url, secret=secret, min_severity=least, tls=hook.tls
            )
        return named

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        if len(self.named_sinks()) < len(self.sinks) + bool(self.webhook):
            raise ValueError("two sinks have the same name")
        return self
