"""The outcome of one check, and how the outcomes are shown."""

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple

from mpibench.base.formatting import count
from mpibench.errors import MpibenchError


class Check(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None  # a command


def show(findings: Sequence[Check], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"checks": [finding._asdict() for finding in findings]}, indent=2), flush=True)
        return
    for finding in findings:
        print(f"{finding.status:<9}{finding.check:<11}{finding.detail}", flush=True)
        if finding.fix:
            print(f"{'':<9}{'fix':<11}{finding.fix}", flush=True)


def failure_of(findings: Sequence[Check], strict: bool = False) -> MpibenchError | None:
    failed = [
        finding.check
        for finding in findings
        if finding.status == "failed" or (strict and finding.status != "ok")
    ]
    return MpibenchError(f"{count(len(failed), 'check')} failed: {', '.join(failed)}.") if failed else None
