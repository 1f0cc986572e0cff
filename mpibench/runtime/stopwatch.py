"""Times each step and its phases."""

import math
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

import numpy as np

from mpibench.runtime.watchdog import heartbeat

COLUMNS = ("seconds", "data", "compute", "sync", "update", "loss")
SECONDS, DATA, COMPUTE, SYNC, UPDATE, LOSS = range(len(COLUMNS))


class Stopwatch:
    """A step begins where the last one ended, so that no time between steps goes uncounted.

    A phase may be lapped several times in a step, and is NaN if it never is.
    """

    is_on_host = True  # its stamps are the host's clock

    def __init__(self, clock: Callable[[], Any] = time.perf_counter) -> None:
        self._clock = clock
        self._table = array("f")
        self._row = [math.nan] * len(COLUMNS)
        self.restart()

    def add_columns(self, count: int) -> None:
        """Adds further phases after COLUMNS. Call it before the first step."""
        self._row += [math.nan] * count

    def resume(self, table: np.ndarray) -> None:
        """Takes the steps of earlier launches. Call it before the first step."""
        self._table.frombytes(table.astype(np.float32).tobytes())

    def restart(self) -> None:
        """Begin the next step now, after a pause that belongs to no step."""
        self._step_began = self._lap_began = self._clock()

    def lap(self, phase: int) -> None:
        """The time since the last lap was spent in this phase."""
        now = self._clock()
        self.add(phase, now - self._lap_began)
        self._lap_began = now
        heartbeat.advance()

    def add(self, phase: int, seconds: float) -> None:
        self._row[phase] = seconds if math.isnan(self._row[phase]) else self._row[phase] + seconds

    def end_step(self, loss: SupportsFloat) -> None:
        now = self._clock()
        self._close(now - self._step_began, float(loss))
        self._step_began = self._lap_began = now

    def stamp(self) -> Any:
        """This moment, for `replay`."""
        return self._clock()

    def latest_stamp(self) -> Any:
        """Returns that of the latest lap, step or restart."""
        return self._lap_began

    def seconds_between(self, first: Any, last: Any) -> float:
        """Takes two stamps that the device has reached."""
        return float(last - first)

    def laps_around(self, waits: Sequence[Any], phase: int, end: Any) -> list[tuple[int, Any]]:
        """Returns the laps of a phase in which each pair of these stamps was a wait for other ranks."""
        waited = sum(waits[1::2]) - sum(waits[: len(waits) & ~1 : 2])
        return [(phase, end - waited), (SYNC, end)]

    def has_reached(self, stamp: Any) -> bool:
        """Whether the device has finished what came before it."""
        return True

    def replay(self, laps: Sequence[tuple[int, Any]], loss: SupportsFloat) -> None:
        """A whole step, after the fact: each phase with the stamp at which it ended."""
        for phase, stamp in laps:
            self.add(phase, stamp - self._lap_began)
            self._lap_began = stamp
        self._close(self._lap_began - self._step_began, float(loss))
        self._step_began = self._lap_began

    def synchronize(self) -> None:
        """Wait until the device has finished every step so far."""

    def host_bound(self, steps: int) -> float:
        """The fraction of the last so many steps in which a GPU waited for the host to issue its work."""
        return math.nan

    @property
    def latest_loss(self) -> float:
        return self._table[LOSS - len(self._row)] if self._table else math.nan

    @property
    def finished_steps(self) -> int:
        return len(self._table) // len(self._row)

    def finished(self) -> np.ndarray:
        """[steps, COLUMNS], of the steps that the device is known to have finished. Any thread may ask."""
        return np.frombuffer(self._table[:], np.float32).reshape(-1, len(self._row))

    def table(self) -> np.ndarray:
        self.synchronize()
        return self.finished()

    def _close(self, seconds: float, loss: float) -> None:
        self._row[SECONDS], self._row[LOSS] = seconds, loss
        self._table.extend(self._row)
        self._row = [math.nan] * len(self._row)
