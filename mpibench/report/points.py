"""Decides which launches are repeats of one point, and what tells points apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mpibench.results.run import RECORD_VARIABLE, Clock, Run

Traits = frozenset[tuple[str, Any]]

# A list of what does not affect speed, so that a setting added later separates runs until it is put here.
_NEUTRAL_SETTINGS = {
    *("seed", "output", "lr", "base_batch_size", "lr_scaling", "lr_warmup_epochs", "lr_schedule", "beta2"),
    *("steps", "epochs", "epoch_size", "warmup_steps"),
    # These are a point's size, or are read from what the run really had.
    *("batch_size", "global_batch_size", "model", "threads", "gpus", "size", "data_dir", "loaders"),
}
_SWITCHES = ("momentum", "weight_decay", "clip_norm")  # only whether they are on changes the work
_NEUTRAL_VARIABLES = re.compile(
    f"{RECORD_VARIABLE}|CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|OMP_NUM_THREADS|LOADEDMODULES|NCCL_DEBUG"
    "|I_MPI_(INFO|PIN_INFO|PIN_MAPPING|HYDRA)|MPICH_INTERFACE"  # launchers set these anew for each launch
)
_NEUTRAL_SOFTWARE = ("h5py", "system")


@dataclass(frozen=True, order=True)
class Layout:
    """Where the ranks were. It changes along a curve, so it is no trait, but repeats must share it."""

    ranks_per_node: int  # the most on any
    gpus: tuple[int, ...]  # those chosen on each node; empty on CPUs
    link: str  # between nodes

    @classmethod
    def of(cls, run: Run) -> "Layout":
        per_node = max(Counter(run.ranks.host).values())
        gpus = run.settings.get("gpus", range(per_node if run.settings.get("device") == "cuda" else 0))
        link = [run.exchange.get(name) for name in ("transport", "interface")] if run.nodes > 1 else []
        return cls(per_node, tuple(gpus), " on ".join(filter(None, link)))


@dataclass(frozen=True)
class Point:
    """Launches that differ in nothing that affects speed."""

    traits: Traits
    ranks: int
    nodes: int
    global_batch_size: int
    layout: Layout
    runs: tuple[Run, ...]
    seconds_per_sample: tuple[float, ...]  # of each run

    @property
    def threads(self) -> int:
        return self.runs[0].threads

    def without(self, *names: str) -> Traits:
        return frozenset(trait for trait in self.traits if trait[0] not in names)

    @property
    def batch_size(self) -> int:
        return self.global_batch_size // self.ranks


def traits_of(run: Run, clock: Clock) -> Traits:
    """Everything that affects speed, apart from the number of ranks and nodes and the batch size."""
    settings = run.settings
    traits = {name: value for name, value in settings.items() if name not in _NEUTRAL_SETTINGS}
    traits |= {name: bool(settings[name]) for name in _SWITCHES if name in settings}
    traits |= {"model": run.model, "framework": run.framework, "sync": run.sync, "threads": run.threads}
    traits |= {"processor": run.processors, "model_file": run.workload.get("file_digest")}
    traits |= {f"size {name}": value for name, value in settings.get("size", {}).items()}
    traits |= {f"{name} version": v for name, v in run.software.items() if name not in _NEUTRAL_SOFTWARE}
    swept = run.environment.get(RECORD_VARIABLE, "").split(",")
    traits |= {n: v for n, v in run.environment.items() if n in swept or not _NEUTRAL_VARIABLES.match(n)}
    traits["shared_nodes"] = run.scheduler.get("exclusive") is False or None
    if settings.get("data_mode") == "stream":
        traits |= {
            "data_dir": run.data.get("staged_from") or run.data.get("location"),
            "loaders": settings.get("loaders"),
        }
    elif settings.get("dataset") in ("images", "text", "sparse"):  # the name does not say which data it is
        traits["train_samples"] = run.data.get("train_samples")
    if clock == "process":  # start-up weighs more in a shorter run
        epochs = settings.get("epochs")
        traits |= {"epochs": epochs, "epoch_size": settings.get("epoch_size")}
        traits["steps"] = None if epochs else len(run.steps.warmup)
    return frozenset((name, str(value)) for name, value in traits.items() if value is not None)


def points_of(runs: Iterable[Run], clock: Clock) -> list[Point]:
    repeats = defaultdict(list)
    for run in runs:
        if run.valid:
            size = run.world_size, run.nodes, run.global_batch_size
            repeats[traits_of(run, clock), *size, Layout.of(run)].append(run)
    return [
        Point(*key, tuple(group), tuple(1 / run.samples_per_second(clock) for run in group))
        for key, group in sorted(repeats.items(), key=lambda item: (sorted(item[0][0]), item[0][1:]))
    ]


def differences(traits: Traits, others: Sequence[Traits]) -> list[str]:
    """What sets these traits apart from the others, as `name=value`."""
    own = dict(traits)
    # A library's version follows from choosing the library, so it is named only where two versions meet.
    values = defaultdict(set)
    for other in others:
        for name, value in other:
            values[name].add(value)
    return [
        f"{name}={value}"
        for name, value in sorted(own.items())
        if len(values[name]) > 1
        or (not name.endswith(" version") and any((name, value) not in o for o in others))
    ]
