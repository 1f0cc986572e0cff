"""The figures of docs/large_batches.md: python -m benchmarks.large_batches FOLDER [PART...]

They are not timings, so a busy machine does no harm. FOLDER keeps the results, and a second call resumes.
"""

import json
import statistics
import sys
from pathlib import Path

from mpibench import api
from tests.support.needs import FASHION_MNIST
from tests.support.shell import Shell

DATA = f"--dataset fashion-mnist --data-dir {FASHION_MNIST} --threads 1 --bind none"
# Each with its target accuracy. A constant learning rate makes the steps to it comparable.
NETWORKS = {
    "lenet": ("--model lenet --lr 0.01", 0.84),
    "fcn5": ("--model fcn5 --size width=64 --optimizer adam --lr 0.0005", 0.82),
}
RECIPE = "--base-batch-size 32 --epoch-size 10240 --lr-warmup-epochs 2"


def train(folder: Path, runs: dict[str, str]) -> None:
    missing = {name: options for name, options in runs.items() if not (folder / f"{name}.h5").exists()}
    for name, options in missing.items():
        Shell(folder).attempt(DATA, options, f"--output {name}.h5")  # one that diverges exits with 1


def accuracy(folder: Path) -> None:
    for optimizer in ("sgd --lr-scaling none", "sgd", "lars", "lamb"):
        for batch in (1024, 4096):
            name, options = (
                f"{optimizer[:4].strip()}{len(optimizer)}-{batch}",
                f"--model lenet --epochs 2 --optimizer {optimizer}",
            )
            train(
                folder,
                {f"{name}-{seed}": f"{options} --batch-size {batch} --seed {seed}" for seed in range(3)},
            )
            found = [api.load_runs(path)[0].epochs.metric[-1] for path in sorted(folder.glob(f"{name}-*.h5"))]
            print(
                f"{optimizer}, {batch}: {statistics.fmean(found):.1%} ({min(found):.1%} to {max(found):.1%})",
                flush=True,
            )


def compare(folder: Path, name: str) -> None:
    options, target = NETWORKS[name]
    common = f"{options} {RECIPE}"
    train(
        folder,
        {
            f"noise-{seed}": f"{common} --epochs 12 --batch-size 128 --lr-scaling sqrt --noise-scale --seed {seed}"
            for seed in range(3)
        },
    )
    sweep = {
        f"sweep-{batch}-{rule}-{seed}": f"{common} --epochs 12 --batch-size {batch} --lr-scaling {rule} --seed {seed}"
        for batch in (32, 64, 128, 256, 512, 1024)
        for rule in ("sqrt", "linear")[: 1 + (batch > 32)]
        for seed in range(3)
    }
    train(folder, sweep)
    for pattern in ("sweep-*.h5", "noise-*.h5"):
        advice = Shell(folder).mpibench(f"advise --json --target {target}", sorted(folder.glob(pattern))).ok()
        print(
            *(row["finding"] for row in json.loads(advice.out)["findings"] if "critical" in row["finding"]),
            sep="\n",
        )


if __name__ == "__main__":
    for part in sys.argv[2:] or ("accuracy", *NETWORKS):
        (own := Path(sys.argv[1], part).absolute()).mkdir(parents=True, exist_ok=True)
        accuracy(own) if part == "accuracy" else compare(own, part)
