"""The folders of a sweep that measures anew each time. Each time is a round, and has a folder of its own."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

_NAME = "round-%Y-%m-%dT%H%M%SZ"


def round_name(began: datetime) -> str:
    return began.astimezone(UTC).strftime(_NAME)


def round_began(folder: Path) -> datetime | None:
    """Returns None if the folder is no round."""
    if not re.fullmatch(r"round-\d{4}-\d\d-\d\dT\d{6}Z", folder.name):
        return None
    try:
        return datetime.strptime(folder.name, _NAME).replace(tzinfo=UTC)
    except ValueError:
        return None


def rounds_among(folders: Iterable[Path]) -> list[Path]:
    """Returns the oldest first."""
    return sorted(filter(round_began, folders))


def point_of(file_name: str) -> str | None:
    """Returns what the names of all repeats of a sweep's point begin with, or None for another file."""
    repeat = re.match(r"(.+-[0-9a-f]{10})-r\d+\.", file_name)
    return repeat[1] if repeat else None
