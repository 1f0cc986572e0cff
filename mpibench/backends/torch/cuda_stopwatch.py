"""Times steps with CUDA events, which are read only once the GPU has passed them."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from mpibench.rank.training.stopwatch import SECONDS, Stopwatch
from mpibench.watchdog import pulse

_RESTART = -1


def _record_event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class CudaStopwatch(Stopwatch):
    def __init__(self, record: Callable[[], Any] = _record_event) -> None:
        self._pending: deque[tuple[int, Any, Any]] = deque()  # column, event, loss
        super().__init__(record)

    def restart(self) -> None:
        self._pending.append((_RESTART, self._clock(), None))

    def lap(self, phase: int) -> None:
        self._pending.append((phase, self._clock(), None))
        pulse.advance()

    def end_step(self, loss: Any) -> None:
        # The copy is queued before the event, so the loss has reached the host once the event has passed.
        on_host = loss.detach().to("cpu", non_blocking=True) if isinstance(loss, torch.Tensor) else loss
        self._pending.append((SECONDS, self._clock(), on_host))
        self._read_finished()

    def settle(self) -> None:
        for _, event, _ in self._pending:
            event.synchronize()
        self._read_finished()

    def _read_finished(self) -> None:
        while self._pending and self._pending[0][1].query():
            column, event, loss = self._pending.popleft()
            if column == SECONDS:
                self._close(self._step_began.elapsed_time(event) / 1000, float(loss))
            elif column != _RESTART:
                self.add(column, self._lap_began.elapsed_time(event) / 1000)
            self._lap_began = event
            if column in (SECONDS, _RESTART):
                self._step_began = event
