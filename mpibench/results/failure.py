"""The record of a sweep's launch that left no result."""

from pathlib import Path
from typing import Any, ClassVar, Literal

import msgspec


class Failure(msgspec.Struct, frozen=True):
    SUFFIX: ClassVar[str] = ".failed.json"

    point: str
    values: dict[str, Any]
    repeat: int
    kind: Literal["memory", "time", "error"]
    reason: str
    limit: str  # on memory or time, as it stood
    log: str


def write_failure(path: Path, failure: Failure) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(failure)))


def read_failure(path: Path) -> Failure | None:
    """A record that is missing or cut off counts as none, so its launch is tried again."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=Failure)
    except (OSError, msgspec.DecodeError):
        return None
