"""Finds and reads the results under the paths that a user gave."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mpibench.errors import BadInput
from mpibench.results.comm import CommRun
from mpibench.results.destination import SUFFIXES
from mpibench.results.failure import Failure, read_failure
from mpibench.results.hdf5 import read_result
from mpibench.results.run import Run


@dataclass(frozen=True)
class Collection:
    runs: Sequence[Run]
    failures: Sequence[Failure] = ()  # a sweep's launches that left no result
    skipped: Sequence[str] = ()  # why files in a folder could not be read
    comms: Sequence[CommRun] = ()

    @classmethod
    def of(
        cls, results: Sequence[Run | CommRun], failures: Sequence[Failure], skipped: Sequence[str] = ()
    ) -> "Collection":
        runs = [each for each in results if isinstance(each, Run)]
        return cls(runs, failures, skipped, [each for each in results if isinstance(each, CommRun)])


def collect(paths: Sequence[Path]) -> Collection:
    """A file that was named, rather than found in a folder, must be readable."""
    runs: dict[object, Run | CommRun] = {}
    skipped = []
    for path in paths:
        if not path.exists():
            raise BadInput(f"{path} does not exist. Give result files, or folders that hold them.")
        for file in _results_below(path) if path.is_dir() else [path]:
            try:
                run = read_result(file)
            except BadInput as error:
                if file == path:
                    raise
                skipped.append(str(error))
            else:
                # A file that was given twice, or copied, is still one launch: not a repeat.
                runs.setdefault((run.started, run.command, run.ranks.process_seconds.tobytes()), run)
    records = sorted({file for path in paths for file in path.rglob(f"*{Failure.SUFFIX}")})
    failures = list(filter(None, map(read_failure, records)))
    if not runs and not failures:
        where = ", ".join(map(str, paths))
        raise BadInput("\n".join([f"no results in {where}. `python -m mpibench.train` makes one.", *skipped]))
    return Collection.of(list(runs.values()), failures, skipped)


def _results_below(folder: Path) -> list[Path]:
    return sorted(p for p in folder.rglob("[!.]*") if p.suffix.lower() in SUFFIXES and not p.is_dir())
