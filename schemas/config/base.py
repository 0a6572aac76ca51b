"""What every section of the configuration shares."""

import ipaddress
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    SecretStr,
    ValidationInfo,
    model_validator,
)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        validate_default=True,
        hide_input_in_errors=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value


def _from_config_folder(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / path.expanduser()


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"there is no file at {path}")
    return path


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:  # its text may quote a secret
        return False


def _http_url(url: str) -> str:
    if not is_http_url(url):
        raise ValueError("must be a URL that starts with http:// or https://")
    return url


def require_https(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme != "https" and not is_loopback(parts.hostname or ""):
        raise ValueError("must use https, except on loopback")
    return url


class HostPort(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, address: str) -> "HostPort":
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise ValueError("must be HOST:PORT, such as 127.0.0.1:8080")
        return cls(host.strip("[]"), int(port))


def _address(address: Any) -> Any:
    HostPort.parse(str(address))
    return address


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def one_line(*, ascii_only: bool = False) -> AfterValidator:
    """For a header's value, which may be a secret."""

    def check(value: str | SecretStr) -> str | SecretStr:
        text = value if isinstance(value, str) else value.get_secret_value()
        if not text.isprintable() or (ascii_only and not text.isascii()):
            raise ValueError(f"must be one line of {'ASCII' if ascii_only else 'text'}")
        return value

    return AfterValidator(check)


def or_else(empty: Any) -> BeforeValidator:
    """For a key that may be left with no value."""
    return BeforeValidator(lambda value: empty if value is None else value)


# For keywords, whose letter case carries no meaning.
AnyCase = BeforeValidator(_lower)
# For a list that may be written as its only item.
OneOrMore = BeforeValidator(
    lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=str | list[str]
)

LocalPath = Annotated[Path, AfterValidator(_from_config_folder)]
LocalFile = Annotated[LocalPath, AfterValidator(_existing)]
Address = Annotated[str, BeforeValidator(_address)]
HttpUrl = Annotated[str, AfterValidator(_http_url)]
HttpsUrl = Annotated[HttpUrl, AfterValidator(require_https)]


class ClientTls(Section):
    """TLS for a connection that Customs opens."""

    ca_file: LocalFile | None = None
    """Trust this private certificate authority instead of the system's."""
    cert_file: LocalFile | None = None
    """A client certificate."""
    key_file: LocalFile | None = None
    """Its key, unless the certificate's file holds it."""


class ServerTls(Section):
    """TLS for a port that Customs serves."""

    cert_file: LocalFile
    """The certificate chain."""
    key_file: LocalFile
    """Its private key."""
