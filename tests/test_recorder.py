import sys

import numpy as np

from mpibench import api
from mpibench.results.hdf5 import read_run
from tests.support.needs import ROOT, need_modules
from tests.support.shell import mpirun

LOOP = """
import time, numpy
from mpibench.recorder import Recorder
recorder = Recorder("mine", 4, warmup_steps=1, output="run.h5", metric="error", higher_is_better=False)
from mpi4py import MPI
rank = MPI.COMM_WORLD.rank
for step in range(STEPS):
    recorder.lap("data")
    time.sleep(0.02)
    recorder.lap("compute")
    recorder.step(rank + step, learning_rate=0.5)
    if step == 1:
        with recorder.pause():
            time.sleep(2)
            recorder.epoch(0.25)
recorder.save([numpy.full(7, WEIGHT)])
"""


def record(shell, steps="3", weight="1"):
    return shell.run(
        mpirun(2), [sys.executable, "-c", LOOP.replace("STEPS", steps).replace("WEIGHT", weight)]
    )


def test_the_example_loop_gives_a_scaling_curve(shell):
    need_modules("torch", "horovod")
    env = {"OMP_NUM_THREADS": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
    for ranks in (1, 2):
        shell.run(mpirun(ranks), [sys.executable, ROOT / "examples/own_loop.py"], env=env).ok()
    rows = shell.report("results --html page.html")["scaling"]
    found = [(row["model"], row["framework"], row["scaling"], row["global_batch_size"]) for row in rows]
    assert found == [("my-net", "torch", "weak", 64), ("my-net", "torch", "weak", 128)]
    run = max(api.load_runs(shell.folder / "results"), key=lambda run: run.world_size)
    assert (run.steps.sync > 0).all()  # without a call of lap()
    assert (
        sum(run.workload["collective_bytes"] * np.array(run.workload["collective_calls"]))
        == 4 * run.parameters
    )


def test_phases_pauses_and_quality_are_recorded(shell):
    record(shell).ok()
    run = read_run(shell.folder / "run.h5")
    assert (list(run.steps.warmup), list(run.steps.loss)) == ([True, False, False], [0.5, 1.5, 2.5])
    assert (run.steps.compute >= 0.02).all()
    assert np.isnan(run.steps.sync).all()
    assert run.seconds() < run.seconds("process") - 2
    assert (run.metric, list(run.epochs.metric), list(run.epochs.end_step)) == ("error", [0.25], [2])
    assert (run.parameters, run.learning_rate, run.valid) == (7, 0.5, True)


def test_replicas_that_differ_are_saved_but_fail(shell):
    assert "different weights from rank 0" in record(shell, weight="rank").err
    assert not read_run(shell.folder / "run.h5").valid


def test_unequal_numbers_of_steps_are_refused(shell):
    assert "the ranks took 3 to 4 steps" in record(shell, steps="3 + rank").err


def test_a_loop_may_go_on_after_saving_and_gets_its_signals_back(shell):
    again = "import signal; assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL\n"
    again += "recorder.step(9); recorder.save()"
    shell.run(
        mpirun(2), [sys.executable, "-c", LOOP.replace("STEPS", "3").replace("WEIGHT", "1") + again]
    ).ok()
    assert list(read_run(shell.folder / "run.h5").steps.loss) == [0.5, 1.5, 2.5, 9]


def test_the_watchdog_names_a_rank_that_hangs_in_its_loop(shell):
    loop = (
        LOOP.replace("STEPS", "3")
        .replace("0.02", "600 * rank * step")
        .replace("warmup_steps=1", "warmup_steps=1, timeout=8")
    )
    assert shell.run(mpirun(2), [sys.executable, "-c", loop]).refusal(1).startswith("rank 1 on")
