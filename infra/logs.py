"""Log lines: JSON for a collector, plain text on a terminal. Both go to standard error."""

import logging
import os
import sys
import traceback
from datetime import UTC, datetime

import orjson

QUIET = "CUSTOMS_QUIET"


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": f"{datetime.fromtimestamp(record.created, UTC):%Y-%m-%dT%H:%M:%S.%f}Z",
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's text may quote the traffic that caused it, so only its type and place are kept.
            frames = traceback.extract_tb(error.__traceback__)[-6:]
            line["error"] = " ".join([type(error).__name__, *(f"{f.filename}:{f.lineno}" for f in frames)])
        if sys.stderr.isatty():
            text = f"{line['time'][11:19]} {line['level']:7} {line['message']} {line.get('error', '')}"
            return repr(text.rstrip())[1:-1] if not text.isprintable() else text.rstrip()
        return orjson.dumps(
            {key: text.encode(errors="replace").decode() for key, text in line.items()}
        ).decode()


def configure_logging(*, quiet: bool = False) -> None:
    """Our own packages log from INFO, libraries from WARNING. `quiet` holds for child processes too."""
    if quiet:
        os.environ[QUIET] = "1"
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("infra", "processors", "gateway", "console"):
        logging.getLogger(package).setLevel(logging.WARNING if os.environ.get(QUIET) else logging.INFO)
