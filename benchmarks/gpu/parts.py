"""The parts of the GPU benchmark. Each runs in a process of its own, and yields its cases.

mpibench and its peers take turns within that process, as a launch for each would use up the time.
"""

import gc
import itertools
import json
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu.journal import Journal, Row
from benchmarks.gpu.running import ROOT
from benchmarks.interleaving import ratios
from benchmarks.peers.gpu_loops import time_loop
from mpibench import api, train
from mpibench.backends.selection import load_backend, why_no_horovod
from mpibench.backends.torch.devices import device_of, module_of
from mpibench.backends.torch.trainer import TorchTrainer
from mpibench.base.bundled import bundled_files
from mpibench.config.options import format_value
from mpibench.errors import BadInput
from mpibench.hardware.accelerators import find_gpus
from mpibench.prediction.memory import Memory, Size
from mpibench.rank.training.meters import Meters
from mpibench.results.hdf5 import read_run
from mpibench.results.run import Run
from mpibench.runs.points import points_of
from mpibench.workload.gpu_batch import default_gpu_batch_size
from mpibench.workload.model_file import load_model_file
from tests.support.shell import Shell

Case = tuple[str, Callable[[], Iterable[Row]]]  # its name, and the function that measures its rows
SMALL = "--small" in sys.argv
FOUND = find_gpus()
_ROUNDS, _WARMUP_STEPS, _STEPS = (2, 1, 3) if SMALL else (3, 5, 20)
# The sizes and the batch: ResNet-50 on ImageNet, and GPT-2 small.
_WORK = {
    "resnet50": ({"resolution": 224, "width": 64}, 128),
    "gpt": ({"vocabulary": 50257, "context": 1024, "width": 768, "depth": 12, "heads": 12}, 8),
}
# The model, the batch size and the activation checkpointing.
_PLANNED = [
    ("gpt:small", 4, "none"),
    ("gpt:small", 32, "none"),
    ("llama:135m", 16, "none"),
    ("llama:135m", 16, "full"),
    ("llama:1b", 1, "none"),
    ("llama:1b", 4, "none"),
    ("llama:1b", 8, "full"),
    ("llama:3b", 2, "full"),
]
if SMALL:
    _PLANNED = [("gpt", 4, "none"), ("llama", 4, "full")]
    _WORK = {
        "resnet50": ({"resolution": 32, "width": 8}, 4),
        "gpt": ({"vocabulary": 300, "context": 16, "width": 32, "depth": 2, "heads": 2}, 4),
    }
_BRIEFLY = "--precision bf16 --warmup-steps 2 --steps 5 --snapshot-seconds 1000"
_LIKE_TUNED = "mpibench --precision bf16 --sync none"
_CONTESTANTS = ("plain loop", "mpibench", "hand-tuned loop", _LIKE_TUNED)
_scratch, _numbers = tempfile.TemporaryDirectory(), itertools.count()


def batch_size_of(model: str) -> int:
    sizes, batch_size = _WORK[model]
    memory_bytes = load_backend("torch").device_memory_bytes(FOUND.gpus[0])
    return min(batch_size, default_gpu_batch_size(load_model_file(model).workload(sizes), memory_bytes))


def flags_for(model: str) -> str:
    sizes, batch_size = _WORK[model][0], batch_size_of(model)
    length = f"--warmup-steps {_WARMUP_STEPS} --steps {_STEPS} --snapshot-seconds 1000"
    return f"--model {model} --size {format_value(sizes)} --batch-size {batch_size} {length}"


def ours(flags: str) -> Run:
    path = Path(_scratch.name, f"{next(_numbers)}.h5")
    if code := train.main([*flags.split(), "--device", "gpu", "--output", str(path)]):
        sys.exit(code)
    gc.unfreeze()  # or the run's network would keep its memory
    gc.collect()
    module_of(FOUND.gpus[0]).empty_cache()
    return read_run(path)


def step_seconds(run: Run) -> float:
    return run.seconds() / run.measured_steps


def exchanges() -> list[str]:
    return ["ddp", "mpi"] if why_no_horovod("torch", FOUND.gpus[0]) else ["horovod", "ddp", "mpi"]


def machine() -> Iterator[Case]:
    yield "machine", _describe


def _describe() -> Iterator[Row]:
    gpu, backend = FOUND.gpus[0], load_backend("torch")
    gpu.vendor.check_build(gpu, backend.gpu_build())
    yield {"gpus": len(FOUND.gpus), "gpu": gpu.vendor.describe(gpu), "driver": gpu.vendor.driver_version()}
    yield {"cpus": len(os.sched_getaffinity(0)), "python": sys.version.split()[0], **backend.versions()}
    obstacle = why_no_horovod("torch", gpu)
    yield {"exchanges": " and ".join(exchanges()) + (f" only, because {obstacle}" if obstacle else "")}


def speed(model: str) -> Iterator[Case]:
    for number in range(_ROUNDS):
        yield f"round {number + 1}", partial(_round, model, backwards=bool(number % 2))
    yield "all rounds", partial(_speeds, model)


def _round(model: str, backwards: bool) -> Iterator[Row]:
    """Forwards and backwards in turn, so that a machine that drifts favours none."""
    sizes, batch_size, device = _WORK[model][0], batch_size_of(model), device_of(FOUND.gpus[0])
    for name in reversed(_CONTESTANTS) if backwards else _CONTESTANTS:
        if name.startswith("mpibench"):
            run = ours(flags_for(model) + name.removeprefix("mpibench"))
            seconds, parameters = step_seconds(run), run.parameters
        else:
            tuned = name == "hand-tuned loop"
            seconds, parameters = time_loop(model, sizes, batch_size, device, tuned, _WARMUP_STEPS, _STEPS)
        yield {"run": name, "batch_size": batch_size, "parameters": parameters, "step_ms": 1000 * seconds}


def _speeds(model: str) -> Iterator[Row]:
    runs = [row for row in Journal.of_this_part().read().rows if "run" in row]
    if len(parameters := {row["parameters"] for row in runs}) != 1:
        sys.exit(f"the contestants did not train one network, but those of {parameters} parameters")
    times = {name: [row["step_ms"] for row in runs if row["run"] == name] for name in _CONTESTANTS}
    for name, own in times.items():
        row: Row = {"contestant": name, "step_ms": statistics.median(own)}
        for other in ("plain loop", "hand-tuned loop"):
            speeds = ratios(times[other], own)
            row[f"speed against the {other}"] = statistics.median(speeds)
            row[f"its range against the {other}"] = [round(pick(speeds), 3) for pick in (min, max)]
        if name == _LIKE_TUNED:
            row["target"] = f"0.98 of the hand-tuned {model}"
            row["met"] = row["speed against the hand-tuned loop"] >= 0.98
        yield row


def phases() -> Iterator[Case]:
    """The profiler slows the host, so the wall clock gets a run of its own."""
    yield "wall clock", _against_wall_clock
    yield "profiler", _against_profiler


def _against_wall_clock() -> Iterator[Row]:
    run, wall_seconds = _watched(None)
    timed = sum(run.phase_seconds().values())
    ratio = timed / (wall_seconds / _STEPS)
    yield {
        "phases_ms": 1000 * timed,
        "over the wall clock": ratio,
        "target": "phases within 2% of the wall clock",
        "met": abs(ratio - 1) <= 0.02,
    }


def _against_profiler() -> Iterator[Row]:
    profile = torch.profiler.profile()  # of the host and of any GPU
    run, _ = _watched(profile)
    timed_phases, events = run.phase_seconds(), profile.events()
    on_host = [event for event in events if event.device_type == torch.autograd.DeviceType.CPU]
    updates = [event for event in on_host if event.name == "update"]
    # A simulated GPU has no kernels of its own.
    kernels = [
        event
        for event in events
        if event.device_type != torch.autograd.DeviceType.CPU and event.name != "update"
    ]
    spans = sorted((event.time_range.start, event.time_range.end) for event in kernels or on_host)
    busy, reached = 0.0, spans[0][0]
    for start, end in spans:
        busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
    update = sum(event.device_time_total if kernels else event.cpu_time_total for event in updates)
    profiled = {"step": reached - spans[0][0], "update": update, "data and compute": busy - update}
    timed_phases |= {
        "step": sum(timed_phases.values()),
        "data and compute": timed_phases["data"] + timed_phases["compute"],
    }
    for name, microseconds in profiled.items():
        ratio = timed_phases[name] / (microseconds / 1e6 / _STEPS)
        # The other two leave out the gaps between kernels, which our phases hold.
        target = (
            {"target": "phases within 5% of the profiler", "met": abs(ratio - 1) <= 0.05}
            if name == "step"
            else {}
        )
        yield {"part": name, "events_ms": 1000 * timed_phases[name], "over the profiler": ratio} | target


def _watched(profile: Any) -> tuple[Run, float]:
    """The meters start and stop where the measured window does, with the GPU idle."""
    times: list[float] = []
    start, stop, apply = Meters.start, Meters.stop, TorchTrainer._apply

    def open_window(meters: Meters) -> None:
        start(meters)
        if profile:
            profile.start()
        times.append(time.perf_counter())

    def close_window(meters: Meters) -> None:
        if len(times) == 1:
            module_of(FOUND.gpus[0]).synchronize()
            times.append(time.perf_counter())
            if profile:
                profile.stop()
        stop(meters)

    def update(*arguments: Any) -> None:
        with torch.profiler.record_function("update") if profile else nullcontext():
            apply(*arguments)

    with (
        mock.patch.multiple(Meters, start=open_window, stop=close_window),
        mock.patch.object(TorchTrainer, "_apply", update),
    ):
        run = ours(f"{flags_for('resnet50')} --precision bf16 --sync none")
    return run, times[1] - times[0]


def two_ranks() -> Iterator[Case]:
    """NCCL refuses two ranks on one GPU, so there only `mpi` has two."""
    shared = f"--sync mpi --gpus 0,0 --batch-size {batch_size_of('resnet50') // 2}"
    yield "one shared GPU", partial(_exchange, shared, 2)
    for name in exchanges():
        yield name, partial(_exchange, f"--sync {name}", min(2, len(FOUND.gpus)))


def _exchange(options: str, ranks: int) -> Iterator[Row]:
    flags = f"{flags_for('resnet50')} --precision bf16 --device gpu {options}"
    if ranks == 1:
        run = ours(flags)
    else:
        shell = Shell.with_gpus(Path(tempfile.mkdtemp(dir=_scratch.name)))
        run = shell.train(flags, launcher=f"mpiexec -n {ranks} --bind-to none")
    yield {
        "sync": run.sync,
        "ranks": run.world_size,
        "gpus": len(set(run.ranks.gpu_uuid)),
        "transport": run.exchange.transport,
        "step_ms": 1000 * step_seconds(run),
        "sync_ms": 1000 * run.phase_seconds()["sync"],
        "flags": sorted(run.flags),
    }


def transformers() -> Iterator[Case]:
    """Tokens per second, MFU and memory, replicated and sharded, and a prediction of that memory."""
    llama = "--model llama --size vocabulary=300,context=16,width=32" if SMALL else "--model llama:135m"
    resnet = f"--model resnet50 --size {format_value(_WORK['resnet50'][0])}"
    # A sample of this llama needs about 3 GB.
    is_large = (load_backend("torch").device_memory_bytes(FOUND.gpus[0]) or 0) > 32e9
    sharded = f"{llama} --sync fsdp --batch-size {8 if is_large else 2}"
    yield "fsdp", partial(_figures, sharded)
    yield "memory of resnet50", partial(_memory, resnet, (16, 32, 128))
    if is_large:
        yield "memory of llama", partial(_memory, llama, (1, 2, 8))
    yield "activation checkpointing", partial(_figures, f"{sharded} --activation-checkpointing")
    config = Path(_scratch.name, "config.json")
    sizes = {"n_layer": 1, "n_embd": 24, "n_positions": 16} if SMALL else {}
    config.write_text(json.dumps({"model_type": "gpt2", **sizes}))
    for library, model in {"transformers": f"hf:{config}", "timm": "timm:vit_small_patch16_224"}.items():
        if find_spec(library):
            yield library, partial(_figures, f"--model {model} --sync fsdp --batch-size 4")


def _figures(flags: str) -> Iterator[Row]:
    yield _row_of(flags, ours(f"{_BRIEFLY} {flags}"))


def _row_of(flags: str, run: Run) -> Row:
    (point,) = points_of([run], "steady")
    names = ("tokens_per_second", "flops_per_second", "mfu", "peak_memory_bytes")
    return {"options": flags} | {name: point.row()[name] for name in names}


def _memory(model: str, batch_sizes: tuple[int, int, int]) -> Iterator[Row]:
    """Predicts the peak at the last batch size from those at the first two."""
    runs = []
    for batch_size in batch_sizes:
        flags = f"{model} --sync ddp --batch-size {batch_size}"
        runs.append(ours(f"{_BRIEFLY} {flags}"))
        yield _row_of(flags, runs[-1])
    memory = Memory("", points_of(runs[:2], "steady"), ())
    error = memory.peak(Size(1, 1, batch_sizes[-1])) / runs[2].peak_memory_bytes - 1
    target = f"memory of {runs[0].model} at four times the batch size within 10%"
    yield {"error": error, "target": target, "met": abs(error) <= 0.1}


def plans() -> Iterator[Case]:
    """Compares `mpibench plan` with trainings on this GPU. No run of mpibench is in the planner's fit."""
    for case in _PLANNED:
        yield " ".join(map(str, case)), partial(_planned, *case)


def _planned(model: str, batch_size: int, checkpointing: str) -> Iterator[Row]:
    known = "H100" if SMALL else FOUND.gpus[0].name
    fixed = {"batch_size": batch_size, "sharding": "none", "activation_checkpointing": checkpointing}
    try:
        report = api.plan(model, nodes=1, gpus_per_node=1, gpu=known, global_batch_size=batch_size, **fixed)
    except BadInput as error:
        yield {"skipped": str(error)}
        return
    plan = report.tables["plans"][0]
    if not plan["fits"]:
        yield {"skipped": "the plan says that it does not fit"}
        return
    flags = f"{_BRIEFLY} --model {model} --batch-size {batch_size} --sync fsdp"
    run = ours(flags + " --activation-checkpointing" * (checkpointing == "full"))
    seconds = step_seconds(run)
    yield {
        "step_ms": 1000 * seconds,
        "error of the step": plan["step_seconds"] / seconds - 1,
        "inside the interval": plan["step_seconds_low"] <= seconds <= plan["step_seconds_high"],
        "peak_memory_bytes": run.peak_memory_bytes,
        "error of the memory": plan["peak_memory_bytes"] / run.peak_memory_bytes - 1,
    }


def recording() -> Iterator[Case]:
    """Measures how much the recorder slows a script. At the smaller batch size, the host limits the speed."""
    for number in range(_ROUNDS):
        yield f"round {number + 1}", partial(_recorded_round, backwards=bool(number % 2))


def _recorded_round(backwards: bool) -> Iterator[Row]:
    batch_sizes = [1, batch_size_of("gpt")]
    device = "cpu" if SMALL else str(device_of(FOUND.gpus[0]))
    script = ["-m", "benchmarks.gpu.own_loop", json.dumps([_WORK["gpt"][0], batch_sizes, device, 3 * _STEPS])]
    shell, seconds = Shell.with_gpus(Path(tempfile.mkdtemp(dir=_scratch.name))), {}
    commands = {"alone": script, "recorded": ["-m", "mpibench.record", "--steps", "9999", *script]}
    for name in sorted(commands, reverse=backwards):
        # The recorder exits with 1, as the script ends before the window is full.
        done = shell.run([sys.executable, *commands[name]], env={"PYTHONPATH": str(ROOT)})
        if not (printed := re.search(r"^seconds (.*)", done.out, re.MULTILINE)):
            sys.exit(done.err)
        seconds[name] = json.loads(printed[1])
    for batch_size, alone, recorded in zip(batch_sizes, seconds["alone"], seconds["recorded"], strict=True):
        yield {"batch_size": batch_size, "step_ms": 1000 * alone, "recorded over alone": recorded / alone}


def defaults() -> Iterator[Case]:
    for model in ["lenet"] if SMALL else bundled_files("models"):
        yield model, partial(_default, model)


def _default(model: str) -> Iterator[Row]:
    """Whether the model's default batch keeps this GPU busy, and how long its default window would be."""
    run = ours(f"--model {model} --warmup-steps {_WARMUP_STEPS} --steps {_STEPS // 2}")
    yield {
        "model": model,
        "batch_size": run.batch_size,
        "peak_memory_bytes": run.peak_memory_bytes,
        "step_ms": 1000 * step_seconds(run),
        "window_seconds": step_seconds(run) * load_model_file(model).workload({}).recipe.gpu_steps,
        "host_bound": float(run.ranks.host_bound[0]),
        "data_share": run.phase_seconds()["data"] / step_seconds(run),
    }


PARTS: dict[str, Callable[[], Iterator[Case]]] = {
    "machine": machine,
    "phases": phases,
    "two-ranks": two_ranks,
    "transformers": transformers,
    "plans": plans,
    "recording": recording,
    "defaults": defaults,
    **{model: partial(speed, model) for model in _WORK},
}

if __name__ == "__main__":
    if not FOUND.gpus:
        sys.exit(
            f"no GPU can be used: {FOUND.error or FOUND.withheld or 'there is none'}. "
            "--rehearse simulates one."
        )
    os.environ["MPI4PY_RC_THREAD_LEVEL"] = "multiple"  # MPI starts once, and a later run may use Horovod
    journal = Journal.of_this_part()
    for case, measure in PARTS[sys.argv[1]]():
        if not journal.read().rows_of(case):
            journal.begin(case)
            journal.finish(case, list(measure()))
    journal.complete()
