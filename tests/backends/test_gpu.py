"""The GPU stopwatches on a simulated device, and the whole GPU path where there is a real one."""

import os

import numpy as np
import pytest

from mpibench.hardware.gpus import visible_gpus
from mpibench.rank.stopwatch import COMPUTE, DATA, LOSS, SECONDS, SYNC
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
    from mpibench.backends.torch.cuda_stopwatch import CudaStopwatch

    device = Device()
    stopwatch = CudaStopwatch(device.record)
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


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("framework", "sync"),
    [
        *(("torch", s) for s in ("horovod", "mpi", "ddp")),
        *(("tensorflow", s) for s in ("horovod", "mpi", "grpc")),
    ],
)
def test_gpus_give_the_cpus_loss_curve(shell, framework, sync):
    if not (gpus := visible_gpus()):
        pytest.skip("no GPU is visible")
    from mpibench.backends.selection import load_backend

    if not load_backend(framework).versions().get("cuda"):
        pytest.skip(f"{framework} is a CPU build")
    common = f"--model lenet --global-batch-size 128 --steps 8 --warmup-steps 0 --framework {framework}"
    on_cpu = shell.train(common, "--sync none")
    shell.environment.pop("CUDA_VISIBLE_DEVICES")
    shell.environment |= {name: value for name, value in os.environ.items() if name.startswith("CUDA_")}
    run = shell.train(common, f"--device cuda --sync {sync}", ranks=min(2, len(gpus)))
    assert len(set(run.ranks.gpu_uuid)) == run.world_size
    assert (run.ranks.peak_device_bytes > 0).all()
    np.testing.assert_allclose(run.steps.loss, on_cpu.steps.loss, atol=1e-3)
