"""The GPU stopwatches on a simulated device, and the whole GPU path where there is a real one."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from mpibench.backends.selection import load_backend
from mpibench.hardware.gpus import visible_gpus
from mpibench.rank.placing import nccl_log
from mpibench.rank.training.stopwatch import COMPUTE, DATA, LOSS, SECONDS, SYNC
from mpibench.settings import EXCHANGES
from tests.support.needs import need_modules
from tests.support.shell import mpirun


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


def test_nccls_transport_is_read_from_its_log_and_its_warnings_are_passed_on(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", {})
    nccl_log.start_log()
    Path(os.environ["NCCL_DEBUG_FILE"]).write_text(
        "n1:9:11 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/IPC/read\n"
        "n1:9:11 [0] NCCL INFO Channel 01/0 : 0[0] -> 2[0] [send] via NET/Socket/3\n"
        "n1:9:11 [0] misc/socket.cc:50 NCCL WARN Connection closed\n"
    )
    assert nccl_log.logged_transports() == {"P2P", "NET/Socket"}
    nccl_log.close_log()
    assert "Connection closed" in capsys.readouterr().err


TENSORS_THROUGH_MPI = """
import torch
from mpi4py import MPI
from mpibench.backends.cuda_aware import mpi_is_cuda_aware
from mpibench.backends.mpi_sum import sum_in_place
from mpibench.backends.torch.collectives import MpiCarrier
from mpibench.comm.timing import time_collective
from mpibench.rank.world import World

carrier, tensor = MpiCarrier(World(MPI.COMM_WORLD), None, None), torch.ones(3)
sum_in_place(MPI.COMM_WORLD, tensor, piece_bytes=0)
assert tensor.tolist() == [2, 2, 2] and mpi_is_cuda_aware()
for carrier.staged in (False, True):
    for name in ("allreduce", "broadcast", "allgather"):
        assert time_collective(carrier, MPI.COMM_WORLD, name, 64).correct
"""


def test_tensors_reach_mpi_directly_and_by_staging_as_a_gpus_would(shell):
    need_modules("torch")
    shell.run(mpirun(2), [sys.executable, "-c", TENSORS_THROUGH_MPI], env={"MV2_USE_CUDA": "1"}).ok()


@pytest.fixture
def gpu_shell(shell):
    """With the machine's GPUs visible. `shell.gpus` is the number of ranks to use."""
    if not (gpus := visible_gpus()):
        pytest.skip("no GPU is visible")
    shell.environment.pop("CUDA_VISIBLE_DEVICES")
    shell.environment |= {name: value for name, value in os.environ.items() if name.startswith("CUDA_")}
    shell.gpus = min(2, len(gpus))
    return shell


def need_cuda_build(framework):
    need_modules(framework)
    if not load_backend(framework).versions().get("cuda"):
        pytest.skip(f"{framework} is a CPU build")


def need_two(shell):
    if shell.gpus < 2:
        pytest.skip("only one GPU is visible")


@pytest.mark.gpu
@pytest.mark.parametrize(("framework", "sync"), [(f, s) for f in EXCHANGES for s in EXCHANGES[f][:3]])
def test_gpus_give_the_cpus_loss_curve(gpu_shell, framework, sync):
    need_cuda_build(framework)
    common = f"--model lenet --global-batch-size 128 --steps 8 --warmup-steps 0 --framework {framework}"
    on_cpu = gpu_shell.train(common, "--sync none --device cpu")
    run = gpu_shell.train(common, f"--device cuda --sync {sync}", ranks=gpu_shell.gpus)
    assert len(set(run.ranks.gpu_uuid)) == run.world_size
    assert (run.ranks.peak_device_bytes > 0).all()
    np.testing.assert_allclose(run.steps.loss, on_cpu.steps.loss, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("framework", EXCHANGES)
def test_mixed_precision_learns_and_the_gpu_is_metered(gpu_shell, framework):
    need_cuda_build(framework)
    run = gpu_shell.train(
        f"--model resnet18 --steps 200 --precision fp16 --device cuda --framework {framework}"
    )
    assert run.steps.loss[-20:].mean() < run.steps.loss[:5].mean()
    assert 0 < run.ranks.gpu_utilisation[0] <= 1
    assert run.joules() / run.seconds() == pytest.approx(run.ranks.gpu_power_watts[0], rel=0.5)
    assert framework != "torch" or sum(run.phase_seconds().values()) == pytest.approx(
        run.seconds() / 200, rel=0.1
    )


@pytest.mark.gpu
def test_our_topology_is_nvidia_smis(gpu_shell):
    (gpu_shell.folder / "theirs.txt").write_text(gpu_shell.run("nvidia-smi topo -m").ok().out)
    ours, theirs = (
        json.loads(gpu_shell.mpibench("topology --json", f).ok().out) for f in ("", "--from theirs.txt")
    )
    assert ours["links"] == theirs["links"]


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["--sync ddp", "--sync mpi", "--sync horovod", "--pairwise"])
def test_collectives_on_gpu_buffers_are_right(gpu_shell, flags):
    need_cuda_build("torch")
    need_two(gpu_shell)
    flags += " --collective all" * (flags != "--pairwise")
    found = json.loads(gpu_shell.run(mpirun(2), "mpibench comm --json --device cuda", flags).ok().out)
    assert all(row["busbw"] > 0 for row in found.get("pairs") or found["allgather"])


@pytest.mark.gpu
def test_a_sweep_places_ranks_on_every_link_that_the_node_has(gpu_shell):
    need_cuda_build("torch")
    need_two(gpu_shell)
    found = json.loads(gpu_shell.mpibench("sweep topology --quick --json --launcher mpirun").ok().out)
    assert found["links"]
    assert not found["failed"]
