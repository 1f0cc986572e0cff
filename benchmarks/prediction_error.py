"""How well `mpibench advise` predicts real runs. As root, with Slurm: python -m benchmarks.prediction_error

Two-node steps are predicted from one-rank runs and `comm` alone, on the tests' cluster, whose link rate
can be set. Then a five-epoch run is predicted from a short one.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.training import OWN_CORE
from mpibench import api
from tests.support.cluster import Cluster
from tests.support.shell import Shell

RATES = ("1gbit", "200mbit")
NETWORKS = (
    "--model fcn5 --batch-size 128 --steps 5",
    "--model lstm --batch-size 32 --steps 6",
    "--model resnet56 --batch-size 16 --steps 12",
)


def train(shell: Shell, nodes: int, sync: str, folder: str) -> None:
    lists = [f"{network} --sync {sync} --warmup-steps 2 --threads 1" for network in NETWORKS]
    for run in shell.train_each(lists, launcher=["srun", f"-N{nodes}", f"-n{nodes}", *OWN_CORE]):
        (shell.folder / folder).mkdir(exist_ok=True)
        run.path.rename(shell.folder / folder / run.path.name)


def two_nodes(folder: Path, sync: str) -> None:
    cluster = Cluster(folder, nodes=2, cpus=1)
    shell, errors = Shell(folder, cluster.on_head(folder), cluster.environment), []
    try:
        for rate in RATES:
            train(shell, 1, sync, "one")
            with cluster.limited(rate, ["n1", "n2"]):
                shell.run(
                    "srun -N2 -n2", OWN_CORE, f"mpibench comm --max-bytes 16M --factor 4 --output {rate}"
                ).ok()
                train(shell, 2, sync, f"truth-{rate}")
        for rate in RATES:
            truth = {
                run.model: run.seconds() / run.measured_steps
                for run in api.load_runs(folder / f"truth-{rate}")
            }
            for row in json.loads(shell.mpibench(f"advise one {rate} --predict-at 2 --json").ok().out)[
                "predictions"
            ]:
                step, real = row["step_seconds"], truth[row["model"]]
                held = row["low"] <= row["speedup"] * step / real <= row["high"]
                errors.append(abs(step / real - 1))
                figures = f"{step:.3f} s for {real:.3f} s, {step / real - 1:+.1%}"
                print(f"{sync} {row['model']} {rate}: {figures}, {'in' if held else 'outside'} its interval")
    finally:
        cluster.stop()
    print(f"{sync}: mean error {statistics.fmean(errors):.1%}", flush=True)


def five_epochs(folder: Path) -> None:
    shell = Shell(folder)
    common = "--model lenet --dataset fashion-mnist --data-dir /usr/share/datasets/fashion-mnist --threads 1"
    short = shell.train(common, "--steps 300", ranks=1)
    row = json.loads(shell.mpibench("advise --epochs 5 --json", short.path).ok().out)["recommendations"][0]
    real = shell.train(common, "--epochs 5", ranks=1).seconds("process")
    print(f"five epochs: {row['seconds']:.1f} s for {real:.1f} s, {row['seconds'] / real - 1:+.1%}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("horovod", "mpi", "epochs"):
        with tempfile.TemporaryDirectory() as scratch:
            five_epochs(Path(scratch)) if part == "epochs" else two_nodes(Path(scratch), part)
