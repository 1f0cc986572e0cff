"""Reads many results for their speeds alone, so that years of them fit in memory."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mpibench.base.forking import call_all
from mpibench.errors import BadInput
from mpibench.results import link_logs
from mpibench.results.collection import files_at, launch_id, read_launches
from mpibench.results.destination import SUFFIXES
from mpibench.results.failure import Failure, read_failure
from mpibench.runs.history import Observation, observations_of


class Record(NamedTuple):
    observations: Sequence[Observation]
    failures: Sequence[Failure]  # of the latest round, or of all if there are no rounds
    skipped: Sequence[str]


def read_record(paths: Sequence[Path], processes: int = 1) -> Record:
    skipped: list[str] = []
    files = list(dict.fromkeys(file for path in paths for file in files_at(path, skipped, every_round=True)))
    results = [file for file in files if file.suffix.lower() in (*SUFFIXES, *link_logs.SUFFIXES)]
    readings = call_all([partial(_observed, file) for file in results], min(processes, len(results) // 20))
    skipped += [each for each in readings if isinstance(each, str)]
    launches = {key: own for each in readings if not isinstance(each, str) for key, own in each.items()}
    if not launches:
        where = ", ".join(map(str, paths))
        raise BadInput(
            "\n".join([f"no dated results in {where}. `mpibench sweep acceptance` makes some.", *skipped])
        )
    latest = dict.fromkeys(file for path in paths for file in files_at(path, []))
    failures = (read_failure(file) for file in latest if file.name.endswith(Failure.SUFFIX))
    return Record([each for own in launches.values() for each in own], list(filter(None, failures)), skipped)


def _observed(file: Path) -> dict[str, list[Observation]] | str:
    """Returns the observations of each launch in the file, or why it has none."""
    reading = read_launches(file, ())
    if isinstance(reading, BadInput):
        return str(reading) if file.suffix.lower() in SUFFIXES else {}
    found = {launch_id(each): own for each in reading if (own := observations_of(each))}
    return found or f"{file} has no valid measurement with a date."
