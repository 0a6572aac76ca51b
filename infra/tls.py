"""TLS contexts from their settings."""

import ssl

from schemas.config.base import ClientTls, ServerTls
from schemas.errors import ConfigError


def client_context(settings: ClientTls) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
        if settings.cert_file:
            context.load_cert_chain(settings.cert_file, settings.key_file)
    except ssl.SSLError as error:
        files = ", ".join(str(path) for _, path in settings if path)
        raise ConfigError(f"tls: {files} must be PEM certificates and a matching key: {error}") from None
    return context


def server_context(settings: ServerTls) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.cert_file, settings.key_file)
    except ssl.SSLError as error:
        raise ConfigError(f"tls: {settings.cert_file} and its key must be a PEM pair: {error}") from None
    return context
