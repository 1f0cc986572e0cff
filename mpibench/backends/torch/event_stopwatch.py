"""Times steps with a GPU's events, which are read only once the GPU has passed them."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mpibench.backends.torch.devices import module_of
from mpibench.hardware.accelerators.vendor import Gpu
from mpibench.runtime.stopwatch import COMPUTE, SECONDS, SYNC, Stopwatch
from mpibench.runtime.watchdog import heartbeat

_RESTART = -1
# A GPU that ends its compute phase this soon after the host has issued it had no queue of work.
_CLOSE_SHARE, _CLOSE_SECONDS = 0.2, 0.005
_MOST_DRIFT = 0.001  # between the GPU's clock and the host's


class _Mark(NamedTuple):
    column: int
    event: Any
    issued: float  # on the host's clock
    loss: Any = None
    copied: Any = None  # a later event, after which the loss is on the host


def gpu_stopwatch(gpu: Gpu) -> "EventStopwatch":
    """It stays on the stream that is current now: FSDP issues its collectives on others."""
    module = module_of(gpu)
    stream = module.current_stream(gpu.index)  # a user's loop may never make its GPU the current one

    def record() -> Any:
        event = module.Event(enable_timing=True)
        event.record(stream)
        return event

    return EventStopwatch(record)


class EventStopwatch(Stopwatch):
    is_on_host = False

    def __init__(
        self, record: Callable[[], Any], host_clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._host_clock = host_clock
        self._pending: deque[_Mark] = deque()
        self._lag = 0.0  # by which the GPU was behind the host, at the last mark that was read
        self._host_bound, self._waited_for_host = bytearray(), False
        super().__init__(record)

    def restart(self) -> None:
        self._mark(_RESTART)

    def lap(self, phase: int) -> None:
        self._read_finished()
        self._mark(phase)
        heartbeat.advance()

    def end_step(self, loss: Any) -> None:
        # The copy is queued before the event, so the loss has reached the host once the event has passed.
        self._mark(SECONDS, loss.detach().to("cpu", non_blocking=True) if torch.is_tensor(loss) else loss)
        self._read_finished()

    def stamp(self) -> _Mark:
        return _Mark(_RESTART, self._clock(), self._host_clock())

    def latest_stamp(self) -> _Mark:
        return self._pending[-1] if self._pending else self._lap_began

    def seconds_between(self, first: _Mark, last: _Mark) -> float:
        return float(first.event.elapsed_time(last.event) / 1000)

    def laps_around(self, waits: Sequence[_Mark], phase: int, end: _Mark) -> list[tuple[int, _Mark]]:
        return [*((SYNC if n % 2 else phase, stamp) for n, stamp in enumerate(waits)), (phase, end)]

    def has_reached(self, stamp: _Mark) -> bool:
        return bool(stamp.event.query())

    def replay(self, laps: Sequence[tuple[int, _Mark]], loss: Any) -> None:
        self._pending.extend(stamp._replace(column=phase) for phase, stamp in laps)
        on_host = loss.to("cpu", non_blocking=True) if torch.is_tensor(loss) else loss
        self._pending.append(laps[-1][1]._replace(column=SECONDS, loss=on_host, copied=self._clock()))
        self._read_finished()

    def synchronize(self) -> None:
        for mark in self._pending:
            (mark.copied or mark.event).synchronize()
        self._read_finished()

    def host_bound(self, steps: int) -> float:
        return statistics.fmean(self._host_bound[-steps:]) if steps > 0 and self._host_bound else math.nan

    def _mark(self, column: int, loss: Any = None) -> None:
        self._pending.append(_Mark(column, self._clock(), self._host_clock(), loss))

    def _read_finished(self) -> None:
        while self._pending and (self._pending[0].copied or self._pending[0].event).query():
            mark = self._pending.popleft()
            if mark.column == _RESTART:
                self._lag = 0
            else:
                self._read(mark, self._lap_began.event.elapsed_time(mark.event) / 1000)
            self._lap_began = mark
            if mark.column in (SECONDS, _RESTART):
                self._step_began = mark

    def _read(self, mark: _Mark, seconds: float) -> None:
        # The sum errs upwards, so that drift cannot add up: it is cut to the time until the mark was seen.
        lag = self._lag + seconds * (1 + _MOST_DRIFT) - (mark.issued - self._lap_began.issued)
        self._lag = min(max(0, lag), self._host_clock() - mark.issued)
        if mark.column == SECONDS:
            self._close(self._step_began.event.elapsed_time(mark.event) / 1000, float(mark.loss))
            self._host_bound.append(self._waited_for_host)
        else:
            self.add(mark.column, seconds)
        if mark.column == COMPUTE:  # waits split the phase into laps, of which the last may be very short
            self._waited_for_host = self._lag < min(_CLOSE_SHARE * self._row[COMPUTE], _CLOSE_SECONDS)
