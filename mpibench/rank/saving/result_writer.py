"""Makes and writes the result of any launch: a training, a user's loop, `comm`, or another program."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from mpibench.errors import MpibenchError
from mpibench.hardware import inventory
from mpibench.rank.saving import provenance
from mpibench.results.arrays import Ranks
from mpibench.results.comm import CommRun
from mpibench.results.destination import Destination
from mpibench.results.hdf5 import encode
from mpibench.results.run import Run
from mpibench.runtime.watchdog.client import Watchdog

Kind = TypeVar("Kind", Run, CommRun)


def new_result(
    kind: type[Kind], rows: Sequence[Mapping[str, Any]], warnings: Sequence[Mapping[str, str]], **fields: Any
) -> Kind:
    """Adds what every result says of its node and its job. `rows` and `warnings` are by rank."""
    fields.setdefault("started", provenance.started())
    fields["hardware"] = inventory.node_hardware() | fields.get("hardware", {})
    # Of warnings with one name, that of the lowest rank is kept.
    flags = {name: text for each in reversed(warnings) for name, text in each.items()}
    fields["flags"] = flags | fields.get("flags", {})
    return kind(
        world_size=len(rows), ranks=Ranks.from_rows(rows), scheduler=provenance.scheduler_job(), **fields
    )


class ResultWriter:
    """Only rank 0 has one. If the job fails, the watchdog marks the last snapshot."""

    def __init__(self, destination: Destination, watchdog: Watchdog | None = None) -> None:
        self._destination, self._watchdog = destination, watchdog
        self.complaints: set[str] = set()

    def snapshot(self, result: Run) -> None:
        """One that cannot be written leaves the last in place, and the run goes on."""
        try:
            self._keep(self._write(result))
        except MpibenchError as error:
            self.complain(error)

    def save(self, result: Run | CommRun) -> Path:
        path = self._write(result)
        self._keep(None)
        return path

    def complain(self, error: MpibenchError) -> None:
        """Warns of something that could not be saved, once for each cause."""
        if str(error) not in self.complaints:
            self.complaints.add(str(error))
            print(f"mpibench: warning: {error}", file=sys.stderr, flush=True)

    def _write(self, result: Run | CommRun) -> Path:
        name = "comm" if isinstance(result, CommRun) else f"{result.model}-{result.framework}"
        name += "-rehearsal" * bool(result.settings.rehearse)
        return self._destination.save(encode(result), f"{name}-{result.sync}-n{result.world_size}")

    def _keep(self, snapshot: Path | None) -> None:
        if self._watchdog:
            self._watchdog.keep(snapshot)
