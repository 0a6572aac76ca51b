"""Settings of the store, of the evidence in it, and of the state that replicas share."""

from typing import Final

from pydantic import Field, SecretStr, field_validator

from schemas.config.base import ClientTls, Section, is_http_url

# Six calendar months are at most 184 days.
MIN_RETENTION_DAYS: Final = 184


class ClickHouse(Section):
    """A ClickHouse server as the store."""

    url: SecretStr
    """Its HTTP interface, such as `https://clickhouse.example.com:8443`. May hold credentials and, as its
    path, the database."""
    database: str | None = Field(None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """Created if it is missing. Absent: the URL's path, or else `customs`."""
    username: str | None = None
    """Absent: the URL's, or else `default`."""
    password: SecretStr | None = None
    """Absent: the URL's."""
    tls: ClientTls | None = None
    """For an `https` URL: a private certificate authority, or a client certificate."""

    @field_validator("url")
    @classmethod
    def _http(cls, url: SecretStr) -> SecretStr:
        if not is_http_url(url.get_secret_value()):
            raise ValueError("must be ClickHouse's HTTP interface, such as http://127.0.0.1:8123")
        return url


class SharedState(Section):
    """PostgreSQL, which holds connections, approvals, containment and rate limits for several machines."""

    url: SecretStr
    """Such as `postgresql://customs:PASSWORD@db.internal/customs?sslmode=verify-full`."""

    @field_validator("url")
    @classmethod
    def _postgres(cls, url: SecretStr) -> SecretStr:
        if not url.get_secret_value().startswith(("postgresql://", "postgres://")):
            raise ValueError("must start with postgresql://")
        return url


class Evidence(Section):
    """How long the record is kept."""

    retention_days: int | None = Field(None, le=36_500)
    """Records older than this expire; at least 184. Absent: they are kept for ever."""

    @field_validator("retention_days")
    @classmethod
    def _six_months(cls, days: int | None) -> int | None:
        if days is not None and days < MIN_RETENTION_DAYS:
            raise ValueError(
                f"must be at least {MIN_RETENTION_DAYS}: Articles 19 and 26(6) of the EU AI Act ask that "
                "logs be kept for six months, and verification treats an earlier expiry as damage. "
                "To remove payloads sooner, use `customs audit erase`"
            )
        return days
