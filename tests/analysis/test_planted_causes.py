"""Real runs with a real cause, which the report has to find."""

import os
import sys

import numpy as np
import pytest
from PIL import Image

from tests.support.shell import mpirun
from tests.support.studies import rows

LENET = "--model lenet --batch-size 256 --steps 30 --threads 1 --bind fill --sync mpi"
UNBOUND = [*mpirun(2), "--bind-to", "none"]
pytestmark = [
    pytest.mark.quiet,
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two ranks need two cores"),
]


def test_a_calm_run_raises_no_alarm_and_a_busy_loop_names_its_rank(shell):
    # A shared host really does slow one core at times, so the calm run is the quickest of three.
    calm = min(shell.train_each([LENET] * 3, launcher=UNBOUND), key=lambda run: run.seconds())
    assert rows([calm], "stragglers") == []
    assert rows([calm], "phases", "bottleneck") == [(None,)]
    assert ("shared_core",) not in rows([calm], "noise", "kind")

    with shell.start("taskset -c", calm.ranks.cpus[1], [sys.executable, "-c", "while True: pass"]) as loop:
        disturbed = shell.train(LENET, launcher=UNBOUND)
        loop.kill()
    ((rank, evidence),) = rows([disturbed], "stragglers", "rank", "evidence")
    assert (rank, "other work took" in evidence) == (1, True)


def test_a_limited_link_shows_as_communication(slurm, two_nodes):
    with two_nodes.limited("20mbit", ["n1", "n2"]):
        flags = "--model lenet --batch-size 16 --steps 10 --threads 1 --bind none"
        runs = [slurm.train(flags, launcher=f"srun -N{n} -n{n}") for n in (1, 2)]
    assert rows(runs, "gap", "largest") == [("communication",)]


def test_a_slow_source_shows_as_data(shell):
    noise = np.random.default_rng(0).integers(0, 255, (400, 400, 3), np.uint8)
    for name in (
        f"images/{part}/{kind}/{n}.png" for part in ("train", "val") for kind in "ab" for n in range(40)
    ):
        (shell.folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise).save(shell.folder / name, compress_level=1)
    # On a core that it shared with a training thread, the loader's time would show as compute.
    flags = "--model lenet --batch-size 8 --steps 8 --warmup-steps 1 --sync none --threads 1 --bind none"
    run = shell.train(flags, "--dataset images --data-dir images --data-mode stream --loaders 1")
    assert rows([run], "phases", "bottleneck") == [("data",)]
