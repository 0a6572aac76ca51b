"""A real Keycloak on loopback, set up through its admin API."""

import contextlib
import os
import shutil

import httpx2

from tests.support.programs import eventually, free_port, need, running
from tests.support.stack import fetch
from tests.support.third_party import cached, run

VERSION = "26.7.3"
PASSWORD = "a-password-for-tests"


def _install(folder):
    artifact = f"org.keycloak:keycloak-quarkus-dist:{VERSION}:tar.gz"
    run(
        "mvn",
        "-q",
        "-B",
        "dependency:copy",
        f"-Dartifact={artifact}",
        f"-DoutputDirectory={folder}",
        cwd=folder,
    )
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder)
    run(folder / f"keycloak-{VERSION}/bin/kc.sh", "build", "--db=dev-file")


def audience(**config):
    name = next(iter(config.values()))
    settings = {f"included.{kind}.audience": value for kind, value in config.items()}
    mapper = {"name": name, "protocol": "openid-connect", "protocolMapper": "oidc-audience-mapper"}
    return mapper | {"config": settings | {"access.token.claim": "true"}}


def user(name, **more):
    profile = {"firstName": "Test", "lastName": "User", "email": f"{name}@example.com", "enabled": True}
    return {"username": name, **profile, "credentials": [{"type": "password", "value": PASSWORD}], **more}


class Keycloak:
    @contextlib.contextmanager
    def running(self, folder):
        need("java", "mvn")
        home = shutil.copytree(
            cached("keycloak", VERSION, _install) / f"keycloak-{VERSION}", folder / "keycloak"
        )
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        start = [home / "bin/kc.sh", "start", "--optimized", "--cache=local", "--http-enabled=true"]
        start += ["--http-host=127.0.0.1", f"--http-port={port}", "--hostname-strict=false"]
        environment = os.environ | {
            "KC_BOOTSTRAP_ADMIN_USERNAME": "admin",
            "KC_BOOTSTRAP_ADMIN_PASSWORD": PASSWORD,
        }
        environment["JAVA_OPTS_APPEND"] = "-XX:TieredStopAtLevel=1"  # it starts sooner
        with running(start, folder / "keycloak.log", port=port, seconds=400, env=environment):
            eventually(lambda: fetch(f"{self.url}/realms/master").status == 200, 300)
            yield self

    def admin(self, method, path, body=None):
        form = {"grant_type": "password", "client_id": "admin-cli", "username": "admin", "password": PASSWORD}
        with httpx2.Client(timeout=120, trust_env=False) as http:
            token = http.post(f"{self.url}/realms/master/protocol/openid-connect/token", data=form).json()
            headers = {"Authorization": f"Bearer {token['access_token']}"}
            answer = http.request(method, f"{self.url}/admin/realms{path}", json=body, headers=headers)
        assert answer.is_success, answer.text
        return answer.json() if answer.content else None

    def realm(self, name, **settings):
        """Creates a realm, and gives its issuer."""
        self.admin("POST", "", {"realm": name, "enabled": True, **settings})
        return f"{self.url}/realms/{name}"

    def open_registration(self, realm, resource):
        """Lets any client register itself, and puts the resource in the audience of its tokens."""
        for policy in self.admin("GET", f"/{realm}/components"):
            if policy.get("subType") == "anonymous":
                self.admin("DELETE", f"/{realm}/components/{policy['id']}")
        basic = next(it["id"] for it in self.admin("GET", f"/{realm}/client-scopes") if it["name"] == "basic")
        self.admin(
            "POST", f"/{realm}/client-scopes/{basic}/protocol-mappers/models", audience(custom=resource)
        )
