"""Writes and reads format version 1."""

import dataclasses
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mpibench.errors import BadInput
from mpibench.results.run import Epochs, Ranks, Run, Steps, Tree

FORMAT, FORMAT_VERSION = "mpibench", 1

_ROOT = (
    *("status", "model", "framework", "sync", "world_size", "global_batch_size"),
    *("learning_rate", "parameters", "started", "command"),
)
_TABLES = {"steps": Steps, "epochs": Epochs, "ranks": Ranks}
_TREES = (
    *("settings", "workload", "data", "exchange", "tuning"),
    *("software", "hardware", "scheduler", "environment", "flags"),
)


def encode(run: Run) -> memoryview:
    """The file's bytes. Built in memory, so that HDF5 never meets a file system's locks or a full disk."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        _write_tree(file, {"format": FORMAT, "format_version": FORMAT_VERSION})
        _write_tree(file, {name: getattr(run, name) for name in _ROOT + _TREES})
        for name in _TABLES:
            table = getattr(run, name)
            for column in dataclasses.fields(table):
                _write_array(
                    file, f"{name}/{column.name}", getattr(table, column.name), column.metadata["units"]
                )
        file["epochs/metric"].attrs.update(name=run.metric, higher_is_better=run.higher_is_better)
        if run.samples is not None:
            _write_array(file, "samples", run.samples, "pixel values")
    return buffer.getbuffer()


def read_run(path: Path) -> Run:
    with _opened(path) as file:
        return _read(file, path)


def read_status(path: Path) -> str:
    with _opened(path) as file:
        return str(file.attrs["status"])


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    try:
        with path.open("rb") as raw, h5py.File(raw, "r") as file:  # through a file object, HDF5 takes no lock
            if str(file.attrs.get("format")) != FORMAT:
                raise BadInput(f"{path} is an HDF5 file, but not an mpibench result.")
            if (version := file.attrs["format_version"]) > FORMAT_VERSION:
                raise BadInput(f"{path} has format version {version}, which is newer. Upgrade mpibench.")
            yield file
    except (PermissionError, FileNotFoundError) as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise BadInput(f"{path} is damaged, or is not an mpibench result ({error}).") from None


def _read(file: h5py.File, path: Path) -> Run:
    fields: dict[str, Any] = {name: _plain(file.attrs[name]) for name in _ROOT}
    fields |= {name: _read_tree(file[name]) for name in _TREES}
    for name, table in _TABLES.items():
        fields[name] = table(*(_read_array(file[name][column.name]) for column in dataclasses.fields(table)))
    metric = file["epochs/metric"].attrs
    run = Run(
        **fields,
        metric=metric["name"],
        higher_is_better=bool(metric["higher_is_better"]),
        samples=_read_array(file["samples"]) if "samples" in file else None,
        path=path,
    )
    if run.steps.seconds.shape != (run.world_size, len(run.steps.warmup)):
        raise ValueError("/steps/seconds is not ranks by steps")
    return run


def _write_array(file: h5py.File, name: str, values: np.ndarray, units: str) -> None:
    if units == "text":
        values = np.array([_storable(text) for text in values], h5py.string_dtype())
    file.create_dataset(name, data=values).attrs["units"] = units


def _read_array(dataset: h5py.Dataset) -> np.ndarray:
    return np.asarray((dataset.asstr() if h5py.check_string_dtype(dataset.dtype) else dataset)[()])


def _write_tree(group: h5py.Group, tree: Tree) -> None:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            _write_tree(group.create_group(name), value)
        elif value is not None:
            group.attrs[name] = _storable(value) if isinstance(value, str) else value


def _read_tree(group: h5py.Group) -> Tree:
    values = {name: _plain(value) for name, value in group.attrs.items()}
    return values | {name: _read_tree(child) for name, child in group.items()}


def _storable(text: str) -> str:
    """A path may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
