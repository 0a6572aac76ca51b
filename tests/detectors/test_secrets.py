"""Every credential here is made at test time, from random characters."""

import base64
import json
import random
import string

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from detectors import marker
from tests.benchmarks.detection import generated_secrets

chance = random.Random(0)


def some(count, alphabet=string.ascii_letters + string.digits):
    return "".join(chance.choices(alphabet, k=count))


def hexa(count):
    return some(count, "0123456789abcdef")


def digits(count):
    return some(count, "123456789")


TOKENS = {
    "age": "AGE-SECRET-KEY-1" + some(58, "QPZRY9X8GF2TVDW0S3JN54KHCE6MUA7L"),
    "airtable": f"pat{some(14)}.{hexa(64)}",
    "anthropic": f"sk-ant-api03-{some(93)}AA",
    "atlassian": f"ATATT3{some(177)}={hexa(8)}",
    "aws": "AKIA" + some(16, string.ascii_uppercase + "234567"),
    "azure_client": f"{some(3)}8Q~{some(34)}",
    "brevo": f"xkeysib-{hexa(64)}-{some(16)}",
    "cloudflare": "cfut_" + some(40) + hexa(8),
    "databricks": "dapi" + hexa(32),
    "digitalocean": "dop_v1_" + hexa(64),
    "discord_bot": f"M{some(25)}.G{some(5)}.{some(38)}",
    "docker": "dckr_pat_" + some(27),
    "doppler": "dp.pt." + some(43),
    "figma": "figd_" + some(40),
    "github": "ghp_" + some(36),
    "github_fine_grained": f"github_pat_{some(22)}_{some(59)}",
    "gitlab": "glpat-" + some(20),
    "google_api": "AIza" + some(35),
    "google_oauth": "ya29." + some(120),
    "google_oauth_client": "GOCSPX-" + some(28),
    "grafana": f"glsa_{some(32)}_{hexa(8)}",
    "groq": "gsk_" + some(52),
    "huggingface": "hf_" + some(34),
    "jwt": f"eyJ{some(17)}.eyJ{some(40)}.{some(43)}",
    "linear": "lin_api_" + some(40),
    "mailchimp": hexa(32) + "-us12",
    "mailgun": "key-" + hexa(32),
    "new_relic": "NRAK-" + some(27).upper(),
    "notion": "ntn_" + digits(11) + some(35),
    "npm": "npm_" + some(36),
    "openai": f"sk-proj-{some(74)}T3BlbkFJ{some(74)}",
    "openrouter": "sk-or-v1-" + hexa(64),
    "perplexity": "pplx-" + some(48),
    "planetscale": "pscale_tkn_" + some(43),
    "postman": f"PMAK-{hexa(24)}-{hexa(34)}",
    "pulumi": "pul-" + hexa(40),
    "pypi": "pypi-AgEIcHlwaS5vcmc" + some(150),
    "replicate": "r8_" + some(37),
    "rubygems": "rubygems_" + hexa(48),
    "sendgrid": f"SG.{some(22)}.{some(43)}",
    "sentry": "sntryu_" + hexa(64),
    "shopify": "shpat_" + hexa(32),
    "slack": f"xoxb-{digits(12)}-{digits(13)}-{some(24)}",
    "slack_webhook": f"hooks.slack.com/services/T{some(8).upper()}/B{some(10).upper()}/{some(24)}",
    "square": "sq0atp-" + some(22),
    "stripe": "sk_live_" + some(24),
    "stripe_webhook": "whsec_" + some(32),
    "telegram": f"{digits(10)}:AA{some(33)}",
    "terraform": f"{some(14)}.atlasv1.{some(67)}",
    "twilio": "SK" + hexa(32),
    "vault": "hvs." + some(90),
}
VALUE = some(12) + "7x" + some(18)


@pytest.mark.parametrize("vendor", TOKENS)
def test_a_vendors_token_is_found_and_named(scanner, vendor):
    text = f"Here it is:\n{TOKENS[vendor]} (keep it safe)"
    assert [(f.rule, f.value) for f in scanner.scan_text(text)] == [(f"secret.{vendor}", TOKENS[vendor])]


@pytest.mark.parametrize(
    "frame",
    [
        '{"password": "%s"}',
        '{"clientSecret":"%s"}',
        "{'api_key': '%s'}",
        "export AWS_SECRET_ACCESS_KEY=%s\n",
        "db:\n  password: %s\n  port: 5432",
        'token = "%s"',
        "X-Api-Key: %s",
        "Authorization: Bearer %s",
        "https://example.com/?access_token=%s&page=2",
        "postgresql://app:%s@db.example.com:5432/app",
        "redis://:%s@cache",
        "Server=db;User Id=sa;Password=%s;",
        "AccountName=a;AccountKey=%s;",
        "<password>%s</password>",
        "Your temporary password is %s.",
        "mysql --password %s app",
    ],
)
def test_a_value_is_found_by_its_place(found, frame):
    assert found(frame % VALUE) == [("secret", VALUE)]


def test_basic_authentication_is_found(found):
    pair = base64.b64encode(b"jane:" + VALUE.encode()).decode()
    assert found(f"Authorization: Basic {pair}") == [("secret", pair)]


def test_a_password_is_masked_whole_whatever_it_holds(masked):
    record = {"password": 'a "b" \\ c', "db_password": 123456, "next": "kept"}
    expected = {"password": marker("secret"), "db_password": marker("secret"), "next": "kept"}
    result = masked({"text": json.dumps(record), **record})
    assert json.loads(result.pop("text")) == result == expected


def test_a_private_key_is_masked_whole_even_as_a_list_of_lines(masked):
    formats = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    pem = ec.generate_private_key(ec.SECP256R1()).private_bytes(*formats).decode()
    assert masked(f"before\n{pem}after") == f"before\n{marker('secret')}\nafter"
    assert set(masked(pem.splitlines())) == {marker("secret")}
    assert masked(pem[:120]) == marker("secret")


@pytest.mark.parametrize(
    "text",
    [
        '{"password": "", "secret": "********", "api_key": "${API_KEY}", '
        '"token": "<your token>", "pwd": "/home/app"}',
        '{"password": "Enter your password", "max_tokens": 4096, '
        '"token_type": "bearer", "key": "a1b2c3d4e5f6a7b8c9"}',
        "password = getpass()\ntoken = self.token\napi_key: str\n"
        "secret = os.environ['SECRET']\nif password == other:",
        "connect(password=password, token=auth_token_2); PWD=/home/app",
        "Use a Bearer token, or Basic authentication. The password is incorrect.",
        "task-sk-learn-tutorial-for-absolute-beginners-part-one https://example.com:8080/a@b",
        'if line == "-----BEGIN PRIVATE KEY-----":',
        "ghp_" + "x" * 36,
        "let signing_key = SigningKey::from_der(spec.curve, bytes);\nlet secret = Zeroizing::new([0u8; 32]);",
        "def f(password: Uint8Array, private_key: Ed25519PrivateKey):\n    self.password = candidate\n",
        "connect(\n    user=name,\n    password=value\n)\ntoken = await get(x)\nsecret = c.Cfg.S3\n",
        "existingSecret: postgres-2024\nsecret: db-credentials\npassword: !vault |\napi_key: OPENAI_API_KEY",
        '{"password": "DB_PASSWORD", "secret": "/run/secrets/db", "private_key": "certs/id.pem"}',
        "password: op://prod/db/password\nclient_secret: projects/acme/secrets/oauth/versions/3",
        '{"folder_token": "fldcnqquW1svRIYVT2Np6Iabcef", "docToken": "doxcnAJ9VRRJqVMYZ1MyKnavXWe"}',
        "- name: DB_PASSWORD\n  valueFrom:\n    secretKeyRef:\n      key: password"
        "\n- name: A\n  value: r7Kq2vX9z",
        '[{"name": "password", "type": "string"}, {"name": "size", "value": "r7Kq2vX9z"}]',
        "Cookie: theme=dark; _ga=GA1.2.1234567890.1234567890; lang=en-GB",
        "https://example.com:8080/users/a@b and postgres://app:${DB_PASSWORD}@db",
    ],
)
def test_talk_of_credentials_passes(found, text):
    assert found(text, "arguments") == []


@pytest.mark.parametrize("name", generated_secrets.formats())
def test_generated_values_are_found_whole_in_real_formats(scanner, name):
    template, seeded = generated_secrets.formats()[name], random.Random(name)
    scored = [each for _ in range(10) for each in generated_secrets.results(scanner, template, seeded)]
    missed = [value for value, whole in scored if not whole]
    assert len(missed) <= len(scored) // 20, missed


@pytest.mark.parametrize(
    "value",
    ["plumorchardlantern", "!r7Kq2vX9z", "r7Kq&2vX9z;Lm4", "a&b=c,d=e9", "it's<4>me.", "Summer(2024)"],
)
@pytest.mark.parametrize("frame", ["A=1\nDB_PASSWORD=%s\nB=2", "spring.datasource.password=%s # old"])
def test_an_unquoted_value_runs_to_the_end_of_its_line(found, frame, value):
    assert found(frame % value) == [("secret", value)]


@pytest.mark.parametrize(
    "token",
    [
        f"ghs_{digits(6)}_eyJ{some(30)}.eyJ{some(300)}.{some(86)}",
        f"glpat-{some(40)}.01.{some(9)}",
        f"xoxe.xoxp-1-{some(160)}",
        f"sk_live_{some(24)}_{some(12)}",
    ],
)
def test_a_token_of_several_parts_is_found_whole(found, token):
    assert found(f"use {token}.") == [("secret", token)]


@pytest.mark.parametrize(
    "value", [TOKENS["github"], "4111 1111 1111 1111", "123-45-6789", "jane@example.com"]
)
def test_a_coloured_value_is_masked_and_its_colours_stay(scanner, found, value):
    cls = found(value)[0][0]
    assert scanner.mask_text(f"got \x1b[1;32m{value}\x1b[0m") == f"got \x1b[1;32m{marker(cls)}\x1b[0m"
    assert found(f"{value[:4]}\x1b[m\x1b[K{value[4:]}") == [(cls, f"{value[:4]}\x1b[m\x1b[K{value[4:]}")]
    assert found(f"got [32m{value}[0m") == [(cls, value)]


def test_a_secret_in_wrapped_base64_goes_with_the_whole_run(found):
    encoded = base64.encodebytes(f"# settings for the app\n{'A=1 ' * 30}\nDB_PASSWORD={VALUE}\n".encode())
    assert found(f"content:\t{encoded.decode()}next: 1") == [("secret", encoded.decode().strip())]


@pytest.mark.parametrize(
    ("text", "sample"),
    [
        ("AKIA" + "IOSFODNN7EXAMPLE", True),
        ("aws_secret_access_key = wJalrXUtnFEMI/K7MDENG/bPxRfiCY" + "EXAMPLEKEY", True),
        ("sk_test_" + "4eC39HqLyjWDarjtT1zdp7dc", True),
        ("API_KEY=sk-" + "1234567890abcdef" * 2, True),
        ("DB_PASSWORD=changeme", True),
        ("postgres://postgres:postgres@localhost", True),
        ("redis://:hunter2@localhost:6379/0", True),
        ("https://user:password@example.com", True),
        ("Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==", True),
        ("postgres://app:hunter2@localhost.evil.example/app", False),
        ("postgres://app:hunter2@localhost:5432,db.example.com/app", False),
        (f"postgres://app:{TOKENS['github']}@localhost", False),
        (f"# a fake example, for localhost\nTEST_KEY = '{TOKENS['aws']}'", False),
        (f"password={VALUE}EXAMPLE", False),
        (f"{TOKENS['stripe']}_example", False),
        ("sk_test_" + some(24), False),
        ("DB_PASSWORD=password123", False),
    ],
)
def test_only_a_credential_that_opens_nothing_is_a_sample(scanner, text, sample):
    assert [(f.cls, f.sample) for f in scanner.scan_text(text)] == [("secret", sample)]
