"""Takes the secrets out of a server's settings, and leaves references to files in their place."""

import os
import re
from pathlib import Path

from detectors import Scanner
from infra.files import write_private

_NAME = (
    r"(?:key|token|secret|passw(?:or)?d|pass|pwd|credentials?|auth(?:orization)?|cookie|signature|sig|pat)s?"
)
_SECRET_NAME = re.compile(rf"(?i)(?:^|[^a-z]|api|access|private){_NAME}(?:$|[^a-z])")
_SCHEME = r"(?:(?i:bearer|basic|token) +)?"
_SECRET_PARTS = re.compile(
    rf"(?i)(?:^|[^a-z]|api|access){_NAME}(?:=|: *){_SCHEME}([^\s&;]+)"  # --token=x, ?key=x, X-Api-Key: x
    r"|://[^/:@]*:([^/@]+)@"  # a URL's password
    r"|(?<![\w-])((?=[\w-]*\d)(?=[\w-]*[a-z])[\w-]*[a-z\d]{16}[\w-]*|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12})"
)
_REFERENCE = re.compile(r"(\$\{[^}]*\})")
_HARMLESS = re.compile(r"(?i)true|false|yes|no|on|off|none|\d{1,3}|")


class Secrets:
    """One route's. Nothing is written until `save`."""

    def __init__(self, folder: Path, config_folder: Path, scanner: Scanner) -> None:
        self.files: dict[Path, str] = {}
        self._folder, self._config_folder, self._scanner = folder, config_folder, scanner

    def hidden(self, label: str, text: str) -> str:
        """The text without its secrets. `label` names its variable or header, or its option."""
        if _HARMLESS.fullmatch(text) or (text.startswith(("/", "~", ".")) and os.path.exists(text)):  # noqa: PTH110
            return text
        if _SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", label)) and not _REFERENCE.search(text):
            return re.sub(rf"(?s)^({_SCHEME})(.+)", lambda it: it[1] + self._kept(label, it[2]), text)
        parts = _REFERENCE.split(text)
        return "".join(
            part if odd % 2 else self._without_parts(label, part) for odd, part in enumerate(parts)
        )

    def save(self) -> None:
        for path, value in self.files.items():
            write_private(path, value.encode())

    def _without_parts(self, label: str, text: str) -> str:
        spans = [found.span(found.lastindex or 0) for found in _SECRET_PARTS.finditer(text)]
        spans += [(it.start, it.end) for it in self._scanner.scan_text(text) if it.cls == "secret"]
        pieces, done = [], 0
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            if end > done and not _HARMLESS.fullmatch(text[start:end]):
                pieces += [text[done:start], self._kept(label, text[max(start, done) : end])]
                done = end
        return "".join([*pieces, text[done:]])

    def _kept(self, label: str, value: str) -> str:
        name = re.sub(r"\W+", "_", label, flags=re.ASCII).strip("_") or "argument"
        path, number = self._folder / name, 1
        while path in self.files or path.exists():
            path = self._folder / f"{name}_{(number := number + 1)}"
        self.files[path] = value
        return f"${{file:{os.path.relpath(path, self._config_folder)}}}"
