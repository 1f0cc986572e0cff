"""The GPU stopwatches, on a device whose clock the tests move."""

from types import SimpleNamespace

import numpy as np
import pytest

from mpibench.runtime.stopwatch import COMPUTE, DATA, LOSS, SECONDS, SYNC
from tests.support.needs import need_modules


class Device:
    """Passes an event only when told to, or when it is waited for."""

    def __init__(self):
        self.milliseconds, self.passed, self.waits = 0, -1, 0

    def record(self):
        return Event(self, self.milliseconds)


class Event:
    def __init__(self, device, milliseconds):
        self.device, self.milliseconds = device, milliseconds

    def query(self):
        return self.milliseconds <= self.device.passed

    def synchronize(self):
        self.device.waits += 1
        self.device.passed = max(self.device.passed, self.milliseconds)

    def elapsed_time(self, later):
        assert self.query()
        assert later.query()
        return later.milliseconds - self.milliseconds


def test_cuda_events_are_read_afterwards_and_never_waited_for_in_a_step():
    need_modules("torch")
    from mpibench.backends.torch.event_stopwatch import EventStopwatch

    device = Device()
    stopwatch = EventStopwatch(device.record)
    for step in range(3):
        for phase, milliseconds in ((DATA, 1), (COMPUTE, 10), (SYNC, 4), (COMPUTE, 20)):
            device.milliseconds += milliseconds
            stopwatch.lap(phase)
        device.passed = device.milliseconds - 40  # the host runs ahead
        stopwatch.end_step(step)
        device.milliseconds += 1000
        stopwatch.restart()
    assert device.waits == 0
    expected = [[0.035, 0.001, 0.030, 0.004, np.nan, step] for step in range(3)]
    np.testing.assert_allclose(stopwatch.table(), expected, rtol=1e-6)


def test_tensorflows_window_includes_the_wait_for_the_gpu_and_has_no_phases():
    need_modules("tensorflow")
    from mpibench.backends.tensorflow.deferred_stopwatch import DeferredStopwatch

    now = [0.0]
    stopwatch = DeferredStopwatch(lambda: now.append(now[-1] + 7), lambda: now[-1])
    for loss in (3, 2, 1):
        now.append(now[-1] + 1)
        stopwatch.lap(DATA)
        stopwatch.end_step(loss)
    assert now[-1] == 3
    table = stopwatch.table()
    assert (table[:, SECONDS].sum(), list(table[:, LOSS])) == (10, [3, 2, 1])
    assert np.isnan(table[:, DATA]).all()


@pytest.mark.parametrize(
    ("host_ms", "gpu_ms", "queue_ms", "exchange_blocks", "expected"),
    [
        (15, 13, 1000, False, 1),
        (1, 0.6, 1000, True, 1),
        (15, 45, 1000, False, 0),
        (15, 45, 1000, True, 0),  # the GPU is idle when each step begins, and then falls behind
        (15, 400, 20, False, 0),  # the driver's queue is full, so that the host takes as long as the GPU
    ],
)
@pytest.mark.parametrize("drift", [0.9999, 1.0001])
def test_a_step_is_bound_by_the_host_if_the_gpu_has_no_queue_of_work(
    host_ms, gpu_ms, queue_ms, exchange_blocks, expected, drift
):
    need_modules("torch")
    from mpibench.backends.torch.event_stopwatch import EventStopwatch

    device = Device()  # `passed` is the host's time, and `milliseconds` that at which the GPU's queue ends
    device.passed = 0
    stopwatch = EventStopwatch(device.record, lambda: drift * device.passed / 1000)
    for _ in range(3000):
        for phase, issue, work in ((DATA, 0.1, 0.05), (COMPUTE, host_ms, gpu_ms), (SYNC, 0, 0)):
            device.passed += issue
            device.milliseconds = max(device.milliseconds + work, device.passed + 0.01)
            device.passed = max(
                device.passed, device.milliseconds - queue_ms * (phase != SYNC or not exchange_blocks)
            )
            stopwatch.lap(phase)
        stopwatch.end_step(0)
    assert stopwatch.host_bound(2990) == expected


def test_a_step_is_bound_by_the_host_also_if_waits_split_its_compute_phase():
    """As under FSDP, where only a few kernels follow the last wait."""
    need_modules("torch")
    from mpibench.backends.torch.event_stopwatch import EventStopwatch

    device = Device()
    device.passed = 0
    stopwatch = EventStopwatch(device.record, lambda: device.passed / 1000)
    for _ in range(20):
        for phase, issue, work in ((COMPUTE, 40, 15), (SYNC, 0.1, 0.3), (COMPUTE, 0.1, 0.2), (DATA, 5, 0)):
            device.passed += issue
            device.milliseconds = max(device.milliseconds + work, device.passed + 0.01)
            stopwatch.lap(phase)
        stopwatch.end_step(0)
    assert stopwatch.host_bound(15) == 1


def test_events_are_recorded_on_the_gpu_that_was_named(monkeypatch):
    need_modules("torch")
    from mpibench.backends.torch import event_stopwatch

    streams = []
    module = SimpleNamespace(
        Event=lambda **_: SimpleNamespace(record=streams.append, query=bool), current_stream=str
    )
    monkeypatch.setattr(event_stopwatch, "module_of", lambda gpu: module)
    event_stopwatch.gpu_stopwatch(SimpleNamespace(index=3)).lap(DATA)
    assert streams == ["3", "3"]
