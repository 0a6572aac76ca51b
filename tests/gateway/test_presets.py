"""Claims shaped as each vendor documents them. Only Keycloak's are also tested against the real thing."""

import pytest

from gateway.identity.principal import resolve
from schemas.config.identity import Claims

KEYCLOAK = {"sub": "u1", "azp": "app", "typ": "Bearer", "preferred_username": "name"}
ENTRA = {"tid": "t", "oid": "o", "sub": "pairwise", "azp": "app", "scp": "read"}
AUTH0 = {"sub": "auth0|1", "azp": "app"}


@pytest.mark.parametrize(
    ("preset", "claims", "kind", "person", "agent"),
    [
        ("generic", {"sub": "u", "client_id": "c", "azp": "z"}, "person", "u", "c"),
        ("generic", {"sub": "u", "client_id": "c", "act": {"sub": "a"}}, "person", "u", "a"),
        ("generic", {"sub": "c", "client_id": "c", "act": {"sub": "a"}}, "machine", "", "a"),
        ("generic", {"sub": ["u"], "azp": "z"}, "unknown", "", "z"),
        ("keycloak", KEYCLOAK, "person", "u1", "app"),
        ("keycloak", KEYCLOAK | {"client_id": "app"}, "machine", "", "app"),
        ("keycloak", KEYCLOAK | {"preferred_username": "service-account-app"}, "machine", "", "app"),
        ("keycloak", KEYCLOAK | {"preferred_username": None}, "unknown", "", "app"),
        ("keycloak", KEYCLOAK | {"sub": None}, "unknown", "", "app"),
        ("keycloak", KEYCLOAK | {"typ": "ID"}, "unknown", "", "app"),
        ("entra", ENTRA, "person", "t/o", "app"),
        ("entra", ENTRA | {"azp": None, "appid": "v1"}, "person", "t/o", "v1"),
        ("entra", ENTRA | {"scp": None, "roles": ["r"]}, "machine", "", "app"),
        ("entra", ENTRA | {"scp": None}, "unknown", "", "app"),
        (
            "entra",
            ENTRA | {"idtyp": "user", "xms_act_fct": "3 9 11", "xms_sub_fct": "1 113"},
            "person",
            "t/o",
            "app",
        ),
        ("entra", ENTRA | {"idtyp": "app", "scp": "/", "xms_sub_fct": "11"}, "machine", "", "app"),
        ("entra", ENTRA | {"idtyp": "user", "xms_sub_fct": "3 13"}, "machine", "", "app"),
        ("okta", {"sub": "a@corp.example", "uid": "00u", "cid": "0oa"}, "person", "00u", "0oa"),
        ("okta", {"sub": "0oa", "cid": "0oa"}, "machine", "", "0oa"),
        ("okta", {"sub": "x", "uid": "x", "sub_profile": "service"}, "machine", "", ""),
        ("auth0", AUTH0, "person", "auth0|1", "app"),
        ("auth0", {"sub": "auth0|1", "client_id": "app"}, "person", "auth0|1", "app"),
        ("auth0", AUTH0 | {"act": {"sub": "outer", "act": {"sub": "inner"}}}, "person", "auth0|1", "outer"),
        ("auth0", AUTH0 | {"sub": "app@clients"}, "machine", "", "app"),
        ("auth0", AUTH0 | {"sub": "agt_1", "sub_profile": "ai_agent"}, "machine", "", "app"),
        ("auth0", AUTH0 | {"sub": "agt_1"}, "unknown", "", "app"),
    ],
)
def test_each_preset_tells_people_from_machines(preset, claims, kind, person, agent):
    principal = resolve({k: v for k, v in claims.items() if v is not None}, "i", preset, Claims())
    assert (principal.kind, principal.person, principal.agent) == (kind, person, agent)


def test_keycloaks_client_roles_carry_their_client():
    roles = {"realm_access": {"roles": ["staff"]}, "resource_access": {"crm": {"roles": ["admin"]}}}
    assert resolve(KEYCLOAK | roles, "i", "keycloak", Claims()).roles == {"staff", "crm:admin"}


def test_entras_group_overage_grants_no_group():
    assert not resolve(ENTRA | {"_claim_names": {"groups": "src1"}}, "i", "entra", Claims()).groups


def test_an_overridden_path_does_not_make_a_machine_a_person():
    paths = Claims(person=["ext", "id"], agent="bot")
    claims = KEYCLOAK | {"ext": {"id": 7}, "bot": "b"}
    assert (
        resolve(claims, "i", "keycloak", paths).person,
        resolve(claims, "i", "keycloak", paths).agent,
    ) == ("7", "b")
    assert resolve(claims | {"client_id": "app"}, "i", "keycloak", paths).person == ""
