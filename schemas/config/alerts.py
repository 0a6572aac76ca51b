"""Settings of alerts and of the rules that raise them."""

import base64
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, field_validator

from schemas.alerts import RULES, Severity
from schemas.config.base import AnyCase, ClientTls, HttpsUrl, Section


def _known(glob: str) -> str:
    family = glob.partition(".")[0]
    if not any(fnmatchcase(rule, glob) or rule == f"{family}.*" for rule in RULES):
        raise ValueError(f"matches no alert rule. The rules are {', '.join(RULES)}")
    return glob


def _one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def signing_key(secret: SecretStr) -> bytes:
    text = secret.get_secret_value()
    try:
        return base64.b64decode(text[6:], validate=True) if text.startswith("whsec_") else text.encode()
    except ValueError:
        raise ValueError("what follows whsec_ must be Base64") from None


class Webhook(Section):
    """Receives each alert as a POST, signed in the manner of Standard Webhooks."""

    url: HttpsUrl
    """Redirects are not followed."""
    secret: SecretStr = Field(min_length=16)
    """The signing key. After `whsec_`, it is read as Base64."""
    min_severity: Annotated[Severity, AnyCase] = "medium"
    """Lesser alerts are not sent."""
    tls: ClientTls | None = None

    @field_validator("secret")
    @classmethod
    def _decodable(cls, secret: SecretStr) -> SecretStr:
        signing_key(secret)
        return secret


class Response(Section):
    """What happens by itself when an alert is raised."""

    rules: Annotated[
        list[Annotated[str, AnyCase, AfterValidator(_known)]],
        BeforeValidator(_one_or_more, json_schema_input_type=str | list[str]),
    ] = Field(min_length=1)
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
    webhook: Webhook | None = None
    responses: list[Response] = []
    """Absent: alerts change nothing."""
