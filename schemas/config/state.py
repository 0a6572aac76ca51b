"""Settings of the state that replicas share."""

from pydantic import SecretStr, field_validator

from schemas.config.base import Section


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
