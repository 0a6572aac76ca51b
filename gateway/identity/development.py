"""Tokens for trying Customs without an identity provider. Only the holder of its keys can mint one."""

import time
from collections.abc import Sequence
from typing import Any

import jwt
from jwt.utils import base64url_encode

ISSUER = "customs:development"


def mint(secret: bytes, audience: str, person: str, agent: str, seconds: int, **claims: Any) -> str:
    now = int(time.time())
    fixed = {"iss": ISSUER, "aud": audience, "sub": person, "client_id": agent, "iat": now}
    return jwt.encode({**fixed, "exp": now + seconds, **claims}, jwt.Key.from_secret(secret, "HS256"))


def verification_keys(secrets: Sequence[bytes]) -> list[jwt.PyJWK]:
    return [jwt.PyJWK({"kty": "oct", "k": base64url_encode(secret).decode()}, "HS256") for secret in secrets]
