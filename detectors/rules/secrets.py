"""Credentials that show what they are: vendors' token formats, keys, JWTs and passwords in URLs."""

import base64
import re
from typing import Final

from detectors.page import SPACE, START, Page, Rule

MAX_SECRET_BYTES: Final = 16_384

_ALNUM, _WORD, _HEX, _BASE64 = "[A-Za-z0-9]", r"[\w-]", "[0-9a-f]", "[A-Za-z0-9+/=]"

# By rule: the prefixes that the vendor documents, and what follows them.
VENDORS: Final[dict[str, tuple[str, str]]] = {
    "age": ("AGE-SECRET-KEY-1", "[A-Z0-9]{58}"),
    "airtable": ("pat", rf"{_ALNUM}{{14}}\.{_HEX}{{64}}"),
    "alibaba": ("LTAI", _ALNUM + "{16,20}"),
    "anthropic": ("sk-ant-", _WORD + "{32,}"),
    "artifactory": ("AKCp cmVmdGtu", _ALNUM + "{56,70}"),
    "atlassian": ("ATATT3 ATCTT3", r"[\w=-]{100,}"),
    "aws": ("AKIA ASIA ABIA ACCA", "[A-Z0-9]{16}"),
    "aws_bedrock": ("ABSK", _BASE64 + "{100,}"),
    "bitbucket": ("ATBB", _ALNUM + "{32}"),
    "brevo": ("xkeysib- xsmtpsib-", f"{_HEX}{{64}}-{_ALNUM}{{16}}"),
    "buildkite": ("bkua_", _HEX + "{40}"),
    "circleci": ("CCIPAT_ CCIPRJ_", r"\w{50,}"),
    "clojars": ("CLOJARS_", _ALNUM + "{60}"),
    "databricks": ("dapi", _HEX + r"{32}(?:-\d)?"),
    "digitalocean": ("dop_v1_ doo_v1_ dor_v1_", _HEX + "{64}"),
    "docker": ("dckr_pat_ dckr_oat_", _WORD + "{27,}"),
    "doppler": ("dp.pt. dp.st. dp.sa. dp.ct.", rf"(?:{_WORD}{{2,35}}\.)?{_ALNUM}{{40,44}}"),
    "dropbox": ("sl.", r"(?:u\.)?[\w=-]{130,}"),
    "duffel": ("duffel_live_ duffel_test_", _WORD + "{43}"),
    "dynatrace": ("dt0c01. dt0s01.", rf"{_ALNUM}{{8,24}}\.{_ALNUM}{{64}}"),
    "facebook": ("EAA", "[A-Z]" + _ALNUM + "{100,400}"),
    "figma": ("figd_", _WORD + "{40,}"),
    "flyio": ("fo1_ fm2_", r"[\w+/=-]{43,}"),
    "github": ("ghp_ gho_ ghu_ ghs_ ghr_", _ALNUM + "{30,}"),
    "github_fine_grained": ("github_pat_", r"\w{50,}"),
    "gitlab": (
        "glpat- gldt- glrt- glptt- glcbt- glft- glsoat- gloas- glagent-",
        rf"{_WORD}{{20,}}(?:\.\w+)*",
    ),
    "google_api": ("AIza", _WORD + "{35}"),
    "google_oauth": ("ya29.", r"[\w.-]{30,}"),
    "google_oauth_client": ("GOCSPX-", _WORD + "{28}"),
    "grafana": ("glsa_ glc_", r"[\w+/=]{32,}"),
    "groq": ("gsk_", _ALNUM + "{48,}"),
    "heroku": ("HRKU-", _WORD + "{36,}"),
    "hubspot": ("pat-na1- pat-na2- pat-eu1-", "[0-9a-f-]{36}"),
    "huggingface": ("hf_ api_org_", _ALNUM + "{34,40}"),
    "langsmith": ("lsv2_pt_ lsv2_sk_", f"{_HEX}{{32}}_{_HEX}{{10}}"),
    "linear": ("lin_api_ lin_oauth_", _ALNUM + "{40,}"),
    "mailgun": ("key-", _HEX + "{32}"),
    "mapbox": ("sk.eyJ", rf"{_WORD}{{20,}}\.{_WORD}{{20,}}"),
    "netlify": ("nfp_", _ALNUM + "{36,}"),
    "new_relic": ("NRAK- NRII- NRAA-", _WORD + "{27,32}"),
    "notion": ("ntn_ secret_", _ALNUM + "{43,50}"),
    "npm": ("npm_", _ALNUM + "{36}"),
    "nuget": ("oy2", "[a-z0-9]{43}"),
    "onepassword": ("ops_eyJ", r"[\w+/=-]{100,}"),
    "openai": ("sk-", rf"(?:(?:proj|svcacct|admin|None)-{_WORD}{{20,}}|{_ALNUM}{{32,}})"),
    "openrouter": ("sk-or-v1-", _HEX + "{64}"),
    "perplexity": ("pplx-", _ALNUM + "{48}"),
    "pinecone": ("pcsk_", r"\w{50,}"),
    "planetscale": ("pscale_tkn_ pscale_pw_ pscale_oauth_", _WORD + "{32,}"),
    "postman": ("PMAK-", f"{_HEX}{{24}}-{_HEX}{{34}}"),
    "pulumi": ("pul-", _HEX + "{40}"),
    "pypi": ("pypi-AgE", _WORD + "{50,}"),
    "replicate": ("r8_", _ALNUM + "{37}"),
    "rubygems": ("rubygems_", _HEX + "{48}"),
    "sendgrid": ("SG.", rf"{_WORD}{{16,32}}\.{_WORD}{{32,64}}"),
    "sentry": ("sntrys_ sntryu_", r"[\w+/=]{60,}"),
    "shippo": ("shippo_live_ shippo_test_", _HEX + "{40}"),
    "shopify": ("shpat_ shpca_ shppa_ shpss_", "[0-9a-fA-F]{32}"),
    "slack": ("xoxb- xoxp- xoxa- xoxr- xoxs- xoxe- xoxc- xapp-", r"\d[A-Za-z0-9-]{18,}"),
    "slack_webhook": ("hooks.slack.com/", r"(?:services|workflows|triggers)/[A-Za-z0-9/]{36,}"),
    "discord_webhook": (
        "discord.com/api/webhooks/ discordapp.com/api/webhooks/",
        rf"\d{{17,20}}/{_WORD}{{60,}}",
    ),
    "sonar": ("squ_ sqp_ sqa_", _HEX + "{40}"),
    "square": ("sq0atp- sq0csp-", _WORD + "{22,43}"),
    "stripe": ("sk_live_ sk_test_ rk_live_ rk_test_", _ALNUM + "{16,}"),
    "stripe_webhook": ("whsec_", _BASE64 + "{24,}"),
    "supabase": ("sbp_ sb_secret_", _WORD + "{30,}"),
    "tailscale": ("tskey-", rf"[a-z]+-{_ALNUM}{{8,}}-{_ALNUM}{{20,}}"),
    "twilio": ("SK", _HEX + "{32}"),
    "vault": ("hvs. hvb. hvr.", _WORD + "{24,}"),
    "xai": ("xai-", _ALNUM + "{80}"),
}
# These prefixes are too common to be triggers by themselves: how many characters must follow, and of what.
_LONGER_TRIGGERS = {"pat": (15, r"[A-Za-z0-9]{14}\."), "SK": (8, "[0-9a-f]{8}"), "key-": (8, "[0-9a-f]{8}")}

_STANDS_IN = re.compile(rb"(?i)x{8}|\*{3}|your[_-]|[_-]here\b|placeholder")


def _vendor(name: str, prefix: str, rest: str) -> Rule:
    rule = f"secret.{name}"
    pattern = re.compile(START + f"{re.escape(prefix)}{rest}(?![A-Za-z0-9])".encode())
    more, following = _LONGER_TRIGGERS.get(prefix, (0, ""))

    def confirm(page: Page, end: int) -> int | None:
        start = end - len(prefix) - more
        found = pattern.match(page.text, start, start + MAX_SECRET_BYTES)
        if found and not _STANDS_IN.match(page.text, start + len(prefix)) and not _in_base64(page, start):
            page.add("secret", rule, *found.span())
        return found.end() if found else None

    return Rule(f"{re.escape(prefix)}{following}".encode(), confirm)


_BASE64_RUN = re.compile(rb"[+/](?:[A-Za-z0-9+/]{64}|[A-Za-z0-9+/]*+,46esab;)")


def _in_base64(page: Page, start: int) -> bool:
    return page.text[start - 1] in b"+/" and bool(_BASE64_RUN.match(page.backwards(start, 80)))


def _shape(name: str, trigger: bytes, pattern: bytes, reach: int) -> Rule:
    """A secret, the pattern's first group, that begins at most `reach` bytes before its trigger ends."""
    compiled = re.compile(pattern)

    def confirm(page: Page, end: int) -> int | None:
        found = compiled.search(page.text, max(0, end - reach), end + 256)
        if found and not _STANDS_IN.match(found[1]):
            page.add("secret", f"secret.{name}", *found.span(1))
        return found.end() if found else None

    return Rule(trigger, confirm)


# A key's body may be split by line breaks, by a diff's signs or by the quotes of a list of lines.
_KEY_BODY = re.compile(
    rb"""(?:(?:[^A-Za-z0-9\\]|\\++[nrt"]?|(?:Proc-Type|DEK-Info|Version|Comment): [^\\"]{0,99}){0,200}+"""
    rb"[A-Za-z0-9+/=]{20,}+)++"
)
_KEY_END = re.compile(rb"(?:[^-]|-(?!----)){0,200}+-----END [A-Z0-9 ]{0,40}-----")


def _private_key(page: Page, end: int) -> int | None:
    start = page.text.rfind(b"-----BEGIN", 0, end)
    if not (body := _KEY_BODY.match(page.text, end)):
        return None
    stop = (_KEY_END.match(page.text, body.end()) or body).end()
    page.add_anywhere("secret", "secret.private_key", start, stop)
    return stop


_JWT = re.compile(START + rb"eyJ[\w-]{8,}+(?P<parts>\.[\w-]*+\.[\w-]*+(?:\.[\w-]++\.[\w-]++)?)?")
_PAGING_KEY = re.compile(
    rb"""(?i)(?:cursor|(?:page|next|continuation|sync|progress"""
    rb"""|resume)[_-]?token|requestState)[\\"':= ]{1,20}\Z"""
)


def _jwt(page: Page, end: int) -> int | None:
    if not (found := _JWT.match(page.text, end - 3)):
        return None
    signed = found["parts"] and len(found["parts"]) > 12
    if signed and not _PAGING_KEY.search(page.before(end - 3, 48)):
        page.add("secret", "secret.jwt", *found.span())
    return found.end()


_PLACEHOLDER = re.compile(
    r"(?i)\$\{|\$\(|\$[a-z_]+\Z|\{\w*\}|\{\{|%\(|%s\Z|%\w+%\Z|<.*>\Z"
    r"|\[.*\]\Z|\[CUSTOMS-|customs1\.|customs-redacted"
    r"|[*•x#.…_-]+\Z|.*(?:\*{3}|x{6}|\.{3}|…|redacted|placeholder"
    r"|[_ -]here\Z)|(?:your|my|some|enter|insert)[_ -]"
    r"|(?:my|your|the|new|old|user|db)?_?(?:pass(?:wd|word|phrase)?|pwd|secret|token|(?:api_?)?key)\Z"
    r"|(?:null|none|nil|true|false|undefined|unknown|n/a|str|string|text"
    r"|hidden|masked|required|optional|empty)\Z"
)


def is_placeholder(value: str) -> bool:
    """Whether the value only shows where a credential would go."""
    return bool(_PLACEHOLDER.match(value, 0, 200))


_URL_PASSWORD = re.compile(rb"""[^\s:/@"\\]{0,128}+:((?:[^\s/@"\\]{1,256}+@){1,4})(?=[\w\[])""")


def _url_password(page: Page, end: int) -> None:
    found = _URL_PASSWORD.match(page.text, page.text.rfind(b"://", 0, end) + 3)
    if found and not re.match(rb"\d{1,5}[?#,;]|[$<{\[%*]", found[1]):
        page.add("secret", "secret.connection_string", found.start(1), found.end(1) - 1)


_AUTHORIZATION = re.compile(SPACE + rb"?([\w.~+/-]{8,}+=*+)")


def _authorization(page: Page, end: int) -> int | None:
    if not (found := _AUTHORIZATION.match(page.text, end)):
        return None
    token = found[1]
    if page.before(end, 6).lower() == b"basic ":
        pair = base64.b64decode(
            token.partition(b"=")[0][: len(token.rstrip(b"=")) // 4 * 4].translate(_STANDARD)
        )
        real = b":" in pair and pair.isascii() and pair.decode().isprintable()
    else:
        real = len(token) >= 16 and looks_random(token.decode()) and not is_placeholder(token.decode())
    if real and not token.startswith(b"eyJ"):
        page.add("secret", "secret.authorization", found.start(1), found.start(1) + len(token.rstrip(b".")))
    return found.end()


_STANDARD = bytes.maketrans(b"-_.~", b"+///")
_TRANSITION = re.compile(r"[A-Za-z]\d|\d[A-Za-z]|[a-z][A-Z][a-z]?[A-Z]")


def looks_random(value: str) -> bool:
    """Unlike words joined into a name."""
    return len(_TRANSITION.findall(value, 0, 200)) >= 2 or (len(value) > 11 and value[-6:].isdigit())


_SPOKEN = re.compile(rb"""(?:\\*+["'`]|\*\*)?([^\s"'`\\]{6,256}+)""")
_WORDS_ONLY = re.compile(rb"[^\w]*[A-Za-z_./()-]+[^\w]*|\d+-\d+")


def _spoken(page: Page, end: int) -> None:
    """After `password is`, or a command's option."""
    found = _SPOKEN.match(page.text, end)
    value = found[1].rstrip(b".,;)*") if found and found[1][0] not in b",:}]-" else b""
    if (
        found
        and value
        and not _WORDS_ONLY.fullmatch(value)
        and not is_placeholder(value.decode(errors="replace"))
    ):
        page.add("secret", "secret.labelled", found.start(1), found.start(1) + len(value))


RULES = [
    *(
        _vendor(name, prefix, rest)
        for name, (prefixes, rest) in VENDORS.items()
        for prefix in prefixes.split()
    ),
    _shape("azure_client", rb"\dQ~", START + rb"([\w~.]{3}\dQ~[\w~.-]{31,34})", 6),
    _shape("azure_sas", rb"[?&;]sig=", rb"sig=([\w+/]{40,}=?)", 4),
    _shape(
        "discord_bot",
        rb"[\w-]{4}\.[GXY][\w-]{5}\.[\w-]{8}",
        START + rb"([MNO][\w-]{23,27}\.[\w-]{6}\.[\w-]{27,40})",
        44,
    ),
    Rule(rb"(?i)pass(?:word|phrase|code) (?:is|was):? |--(?:password|token|api-key|secret) ", _spoken),
    _shape("mailchimp", rb"[0-9a-f]{4}-us\d", START + rb"([0-9a-f]{32}-us\d{1,2})\b", 36),
    _shape("telegram", rb"\d:AA", rb"(?<!\d)(\d{8,10}:AA[\w-]{32,34})", 13),
    _shape("terraform", rb"\.atlasv1\.", rb"([A-Za-z0-9]{14}\.atlasv1\.[\w=-]{60,})", 23),
    Rule(rb"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----", _private_key),
    Rule(rb"eyJ", _jwt),
    Rule(rb'://[^\s:/@"\\]*:[^\s/@"\\]+@', _url_password),
    Rule(rb"(?i)bearer |basic |authorization: token ", _authorization),
]
