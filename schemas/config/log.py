"""Settings of the event log."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, field_validator, model_validator

from schemas.config.base import ClientTls, HostPort, HttpsUrl, Section
from schemas.log import Topic


def _upper(value: Any) -> Any:
    return value.upper() if isinstance(value, str) else value


def _joined(brokers: Any) -> Any:
    return ",".join(map(str, brokers)) if isinstance(brokers, list) else brokers


def _brokers(bootstrap: str) -> str:
    brokers = [broker.strip() for broker in bootstrap.split(",")]
    for broker in brokers:
        if "/" in broker:
            raise ValueError("must be HOST:PORT, with no scheme: `tls` and `sasl` choose the protocol")
        HostPort.parse(broker)
    return ",".join(brokers)


Mechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"]


class Sasl(Section):
    """How Customs signs in to the brokers."""

    mechanism: Annotated[Mechanism, BeforeValidator(_upper)] = "PLAIN"
    """Without `tls`, `PLAIN` and `OAUTHBEARER` send their secret in clear."""
    username: str = ""
    """The Kafka user or, with `token_url`, the OAuth client's id."""
    password: SecretStr = SecretStr("")
    """Its password or secret."""
    token_url: HttpsUrl | None = None
    """For `OAUTHBEARER`: where the client credentials grant gives a token."""
    scope: str | None = None
    """The scope to ask for there."""
    extensions: dict[str, str] = {}
    """Sent with the token, such as Confluent Cloud's `logicalCluster` and `identityPoolId`."""
    aws_region: str | None = None
    """For `OAUTHBEARER` on Amazon MSK: sign with this machine's AWS credentials. Needs the `msk` extra."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if bool(self.token_url) + bool(self.aws_region) != (self.mechanism == "OAUTHBEARER"):
            raise ValueError("OAUTHBEARER, and no other mechanism, needs one of token_url and aws_region")
        if not self.aws_region and not {"username", "password"} <= self.model_fields_set:
            raise ValueError("needs a username and a password")
        return self


class Kafka(Section):
    """Apache Kafka as the event log."""

    bootstrap: Annotated[str, BeforeValidator(_joined), AfterValidator(_brokers)]
    """Brokers as HOST:PORT, separated by commas."""
    prefix: str = Field("customs", pattern=r"^[A-Za-z0-9._-]+$", max_length=200)
    """The first part of each topic's and consumer group's name."""
    tls: ClientTls | None = None
    """`{}` trusts the system's certificate authorities. Absent: no TLS."""
    sasl: Sasl | None = None
    """Absent: no authentication, unless `tls` has a client certificate."""
    partitions: int = Field(4, ge=1, le=1024)
    """Of the events topic, when Customs creates it. Each is a chain, and has at most one worker."""
    replicas: int | None = Field(None, ge=1, le=32)
    """Of each topic. A write needs all but one of them. Absent: 3, or 1 on a cluster of one broker."""
    retention_days: float = Field(7, gt=0)
    """Of the events topic, when Customs creates it: how long the processors may be away."""
    session_seconds: float = Field(10, ge=1, le=300)
    """How long a silent worker keeps its partitions before another takes over."""

    @field_validator("tls", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        return value if not isinstance(value, bool) else {} if value else None

    def topic(self, topic: Topic) -> str:
        return f"{self.prefix}.{topic}"
