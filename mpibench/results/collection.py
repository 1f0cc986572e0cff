"""Finds and reads the results under the paths that a user gave."""

from collections.abc import Sequence
from pathlib import Path

from mpibench.errors import BadInput
from mpibench.results.destination import SUFFIXES
from mpibench.results.hdf5 import read_run
from mpibench.results.run import Run


def collect_runs(paths: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """The runs, and why any file in a folder was skipped. A file that was named must be readable."""
    runs: dict[object, Run] = {}
    skipped = []
    for path in paths:
        if not path.exists():
            raise BadInput(f"{path} does not exist. Give result files, or folders that hold them.")
        for file in _results_below(path) if path.is_dir() else [path]:
            try:
                run = read_run(file)
            except BadInput as error:
                if file == path:
                    raise
                skipped.append(str(error))
            else:
                # A file that was given twice, or copied, is still one launch: not a repeat.
                runs.setdefault((run.started, run.command, run.ranks.process_seconds.tobytes()), run)
    if not runs:
        where = ", ".join(map(str, paths))
        raise BadInput("\n".join([f"no results in {where}. `python -m mpibench.train` makes one.", *skipped]))
    return list(runs.values()), skipped


def _results_below(folder: Path) -> list[Path]:
    return sorted(p for p in folder.rglob("[!.]*") if p.suffix.lower() in SUFFIXES and not p.is_dir())
