"""Writes and reads format version 1."""

import dataclasses
import io
import mmap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mpibench.comm.request import COLLECTIVES
from mpibench.errors import BadInput
from mpibench.results.comm import CommRun, Pairs, Sizes
from mpibench.results.run import PHASES, Epochs, Ranks, Run, Steps, Tree

FORMAT, COMM_FORMAT, FORMAT_VERSION = "mpibench", "mpibench-comm", 1

_MAPPED_BYTES = 2**24  # larger arrays stay on disk, where the kernel can drop them again
_REQUIRED = ("status", "model", "framework", "sync", "world_size", "global_batch_size")
_OPTIONAL = {"learning_rate": np.nan, "parameters": 0, "started": "", "command": ""}
_COMM_ROOT = ("status", "sync", "device", "world_size", "started", "command")
_COMM_TREES = (
    *("settings", "exchange", "tuning", "software", "hardware"),
    *("scheduler", "environment", "flags", "topology"),
)
_TREES = (*_COMM_TREES, "workload", "data")


def encode(run: Run | CommRun) -> memoryview:
    """The file's bytes. Built in memory, so that HDF5 never meets a file system's locks or a full disk."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        if isinstance(run, CommRun):
            tables = {**run.collectives, "pairs": run.pairs, "ranks": run.ranks}
            _write(file, COMM_FORMAT, {name: getattr(run, name) for name in _COMM_ROOT + _COMM_TREES}, tables)
        else:
            tree = {name: getattr(run, name) for name in (*_REQUIRED, *_OPTIONAL, *_TREES)}
            _write(file, FORMAT, tree, {"steps": run.steps, "epochs": run.epochs, "ranks": run.ranks})
            file["epochs/metric"].attrs.update(name=run.metric, higher_is_better=run.higher_is_better)
            if run.samples is not None:
                _write_array(file, "samples", run.samples, "pixel values")
    return buffer.getbuffer()


def read_result(path: Path) -> Run | CommRun:
    with _opened(path) as file:
        return _read_comm(file, path) if _plain(file.attrs["format"]) == COMM_FORMAT else _read(file, path)


def read_run(path: Path) -> Run:
    if isinstance(result := read_result(path), CommRun):
        raise BadInput(f"{path} is from `mpibench comm`, and holds no training.")
    return result


def read_status(path: Path) -> str:
    with _opened(path) as file:
        return str(file.attrs["status"])


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    try:
        with path.open("rb") as raw, h5py.File(raw, "r") as file:  # through a file object, HDF5 takes no lock
            if _plain(file.attrs.get("format")) not in (FORMAT, COMM_FORMAT):
                raise BadInput(f"{path} is an HDF5 file, but not an mpibench result.")
            if (version := file.attrs["format_version"]) > FORMAT_VERSION:
                raise BadInput(f"{path} has format version {version}, which is newer. Upgrade mpibench.")
            yield file
    except (PermissionError, FileNotFoundError) as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise BadInput(f"{path} is damaged, or is not an mpibench result ({error}).") from None


def _read(file: h5py.File, path: Path) -> Run:
    """Little is required, so that other programs can write the format and later versions can add to it."""
    root = {name: _plain(value) for name, value in file.attrs.items()}
    ranks, steps = root["world_size"], _columns(file, "steps", path)
    shape = steps["seconds"].shape
    if shape != (ranks, len(steps["warmup"])) or ranks < 1:
        raise ValueError("/steps/seconds is not ranks by steps")
    shapes = dict.fromkeys(("seconds", *PHASES), shape) | dict.fromkeys(("loss", "learning_rate"), shape[1:])
    filled = {name: np.broadcast_to(steps.get(name, np.nan), each) for name, each in shapes.items()}
    epochs = _columns(file, "epochs", path)
    metric = epochs.get("metric", np.empty(0))
    about = file["epochs/metric"].attrs if "metric" in epochs else {}
    name = _plain(about.get("name", ""))
    return Run(
        **{key: root[key] for key in _REQUIRED},
        **{key: root.get(key, default) for key, default in _OPTIONAL.items()},
        **_trees(file, _TREES),
        steps=Steps(**filled, warmup=steps["warmup"].astype(bool)),
        epochs=Epochs(
            metric,
            epochs.get("end_step", np.arange(1, len(metric) + 1) * shape[1] // max(1, len(metric))),
            epochs.get("evaluation_seconds", np.full(len(metric), np.nan)),
        ),
        ranks=Ranks.from_columns(ranks, _columns(file, "ranks", path)),
        metric=name,
        higher_is_better=bool(about.get("higher_is_better", name in ("accuracy", "auc"))),
        samples=_read_array(file["samples"], path) if "samples" in file else None,
        path=path,
    )


def _read_comm(file: h5py.File, path: Path) -> CommRun:
    def table(kind: Any, name: str) -> Any:
        columns = _columns(file, name, path)
        return kind(*(columns[column.name] for column in dataclasses.fields(kind)))

    return CommRun(
        **{name: _plain(file.attrs[name]) for name in _COMM_ROOT},
        **_trees(file, _COMM_TREES),
        ranks=Ranks.from_columns(int(file.attrs["world_size"]), _columns(file, "ranks", path)),
        collectives={name: table(Sizes, name) for name in COLLECTIVES if name in file},
        pairs=table(Pairs, "pairs") if "pairs" in file else None,
        path=path,
    )


def _write(file: h5py.File, kind: str, tree: Tree, tables: Mapping[str, Any]) -> None:
    _write_tree(file, {"format": kind, "format_version": FORMAT_VERSION, **tree})
    for name, table in tables.items():
        for column in dataclasses.fields(table) if table else ():
            _write_array(file, f"{name}/{column.name}", getattr(table, column.name), column.metadata["units"])


def _write_array(file: h5py.File, name: str, values: np.ndarray, units: str) -> None:
    if units == "text":
        values = np.array([_storable(text) for text in values], h5py.string_dtype())
    file.create_dataset(name, data=values).attrs["units"] = units


def _columns(file: h5py.File, name: str, path: Path) -> dict[str, np.ndarray]:
    members = file[name].items() if name in file else ()
    return {key: _read_array(member, path) for key, member in members if isinstance(member, h5py.Dataset)}


def _read_array(dataset: h5py.Dataset, path: Path) -> np.ndarray:
    kind = dataset.dtype
    if kind.kind in "OS":
        return np.asarray(dataset.asstr()[()])
    if dataset.nbytes > _MAPPED_BYTES and (offset := dataset.id.get_offset()):
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(mapped, kind, dataset.size, offset).reshape(dataset.shape)
    return np.asarray(dataset[()])


def _write_tree(group: h5py.Group, tree: Tree) -> None:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            _write_tree(group.create_group(name), value)
        elif value is not None:
            group.attrs[name] = _storable(value) if isinstance(value, str) else value


def _trees(file: h5py.File, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: _read_tree(file[name]) if name in file else {} for name in names}


def _read_tree(group: h5py.Group) -> Tree:
    values = {name: _plain(value) for name, value in group.attrs.items()}
    return values | {
        name: _read_tree(child) for name, child in group.items() if isinstance(child, h5py.Group)
    }


def _storable(text: str) -> str:
    """A path may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    plain = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    return plain.decode() if isinstance(plain, bytes) else plain
