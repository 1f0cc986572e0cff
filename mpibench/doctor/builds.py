"""Whether Horovod, the frameworks, MPI and the GPUs were made for each other."""

import importlib.metadata
import importlib.util
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from mpibench.doctor.finding import Finding

REBUILD = "mpibench install-horovod"
_HOROVODS_NAMES = {"torch": "pytorch", "tensorflow": "tensorflow"}
_CUDA_12 = {
    "torch": "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126",
    "tensorflow": "pip install 'tensorflow[and-cuda]'",
}


def installed_frameworks() -> dict[str, str]:
    """Without importing them."""
    versions = {}
    for name in _HOROVODS_NAMES:
        for distribution in (name, f"{name}-cpu"):
            with suppress(importlib.metadata.PackageNotFoundError):
                versions[name] = importlib.metadata.version(distribution)
    return versions


def horovod_built_for() -> dict[str, str] | None:
    """The frameworks' versions, which Horovod records. None if it is not installed."""
    if not ((spec := importlib.util.find_spec("horovod")) and spec.origin):
        return None
    record = Path(spec.origin).with_name("metadata.json")
    built = json.loads(record.read_text()) if record.exists() else {}
    return {ours: built[theirs] for ours, theirs in _HOROVODS_NAMES.items() if theirs in built}


def judge_horovod(built_for: Mapping[str, str] | None, installed: Mapping[str, str]) -> Finding:
    if built_for is None:
        return Finding("horovod", "warning", "it is not installed, so --sync auto will mean mpi", REBUILD)
    for name in sorted(built_for.keys() & installed.keys()):
        if built_for[name].partition("+")[0] != installed[name].partition("+")[0]:
            detail = f"it was built for {name} {built_for[name]}, but {installed[name]} is installed"
            return Finding("horovod", "failed", detail, REBUILD)
    if missing := sorted(installed.keys() - built_for.keys()):
        return Finding("horovod", "warning", f"it is not built for {missing[0]}", REBUILD)
    return Finding("horovod", "ok", "built for " + " and ".join(f"{k} {v}" for k, v in built_for.items()))


def loaded_mpi_libraries(maps: str) -> list[str]:
    """From /proc/self/maps. There are two if Horovod was built with another MPI than mpi4py loads."""
    return sorted(set(re.findall(r"/\S*/libmpi(?:ch)?\.so\S*", maps)))


def judge_gpu(
    framework: str,
    built: tuple[str, Sequence[str]] | None,
    driver: tuple[int, int],
    name: str,
    capability: tuple[int, int],
) -> Finding:
    """`built` is the framework's CUDA version, and its architectures, such as sm_80 and compute_90."""
    gpu, supported = f"{name} (compute capability {capability[0]}.{capability[1]})", "{}.{}".format(*driver)
    if built is None:
        return Finding(
            "gpu", "failed", f"{gpu} is visible, but this {framework} is a CPU build", _CUDA_12[framework]
        )
    version, architectures = built
    numbers = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    targets = [(kind, (int(major), int(minor))) for kind, major, minor in numbers]
    # A binary runs within its major version, and PTX is compiled for any later one (CUDA programming guide).
    runs = any(
        target <= capability and (kind == "compute" or target[0] == capability[0]) for kind, target in targets
    )
    if targets and not runs:
        too_old = capability < min(target for _, target in targets)
        detail = f"{framework} has no kernels for {gpu}, only for {', '.join(architectures)}"
        return Finding(
            "gpu", "failed", detail, _CUDA_12[framework] if too_old else f"pip install --upgrade {framework}"
        )
    if (major := version.partition(".")[0]).isdecimal() and int(major) > driver[0]:
        detail = f"{framework} was built with CUDA {version}, but the driver supports only {supported}"
        return Finding("gpu", "failed", detail, _CUDA_12[framework])
    return Finding("gpu", "ok", f"{gpu}; the driver supports CUDA {supported}, and {framework} has {version}")
