"""Reads the report that `customs launch` sends from another machine."""

from typing import Literal

import orjson
from pydantic import BaseModel, ValidationError

from gateway.refusal import bad_request
from gateway.reports.report import Reading, Report

PATH = "/v1/launches"


class LaunchReport(BaseModel):
    """What the launcher claims. Only the person and agent of its token are verified."""

    decision: Literal["pass", "block"]
    reason: str
    program: str
    sha256: str
    arguments: list[str]
    operator: str  # user@host

    def as_report(self) -> Report:
        rule = "launch.allowed" if self.decision == "pass" else "launch.denied"
        fields = {"method": "launch", "target": self.program, "rule": rule}
        payload = self.model_dump(include={"sha256", "arguments", "operator"})
        return Report(
            "launch", fields | self.model_dump(include={"decision", "reason"}), orjson.dumps(payload)
        )


def read(body: bytes, media_type: str) -> Reading:
    try:
        return Reading([LaunchReport.model_validate_json(body).as_report()], b"{}")
    except ValidationError:
        raise bad_request("request.malformed", "this is not the report of a launch") from None
