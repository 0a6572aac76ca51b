"""Gives those who sign in through the issuer their role in the console."""

from typing import Any

from yarl import URL

from console.web.sessions import Session
from gateway.identity.principal import resolve
from gateway.identity.signin import SignIn
from infra.http import Problem
from schemas.config.console import Members, Oidc


class Provider(SignIn):
    def __init__(self, settings: Oidc, console: URL) -> None:
        super().__init__(settings, str(console.with_path("/sign-in/callback")))

    async def session(self, code: str, nonce: str, verifier: str) -> Session:
        return self._admitted(await self.claims(code, nonce, verifier))

    def _admitted(self, claims: dict[str, Any]) -> Session:
        settings, subject = self._settings, claims["sub"]
        held = resolve(claims, settings.issuer, settings.preset, settings.claims)
        name = held.name or subject
        person = subject if name == subject else f"{name} ({subject})"

        def among(members: Members) -> bool:
            return bool(
                subject in members.people or held.roles & {*members.roles} or held.groups & {*members.groups}
            )

        if among(settings.approvers):
            return Session(person, name, "approver")
        if among(settings.viewers):
            return Session(person, name, "viewer")
        found = f"roles {sorted(held.roles)} and groups {sorted(held.groups)}"
        detail = f"The ID token of {person} has {found}. Neither console.oidc.viewers nor approvers match."
        raise Problem(403, "You have no role in this console", detail)
