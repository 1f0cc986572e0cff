"""Writes and reads format version 1."""

import dataclasses
import io
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import h5py
import msgspec
import numpy as np

from mpibench.base.formatting import valid_text
from mpibench.base.redaction import redact_command, redact_variables
from mpibench.config.comm import COLLECTIVES
from mpibench.errors import BadInput
from mpibench.results.arrays import Epochs, GradientNorms, Ranks, Steps
from mpibench.results.comm import CommRun, Pairs, Sizes
from mpibench.results.groups import Group, declarations
from mpibench.results.h5_reading import read_array, read_attributes, read_columns, read_tree
from mpibench.results.run import PHASES, Result, Run, stored_fields
from mpibench.results.step_log import StepLog
from mpibench.results.upgrade import upgrade_run
from mpibench.results.validation import check_result, checked, checked_group

FORMAT, COMM_FORMAT, FORMAT_VERSION = "mpibench", "mpibench-comm", 1
_COMPRESSED_FROM_BYTES = 2**16

Kind = TypeVar("Kind", bound=Result)


def encode(run: Run | CommRun) -> memoryview:
    """Returns the file's bytes. They are built in memory, so that HDF5 never meets a lock or a full disk."""
    buffer, run = io.BytesIO(), _without_secrets(run)
    with h5py.File(buffer, "w") as file:
        if isinstance(run, CommRun):
            _write(file, COMM_FORMAT, run, {**run.collectives, "pairs": run.pairs})
        else:
            tables = {"steps": run.steps, "epochs": run.epochs, "gradient_norms": run.gradient_norms}
            _write(file, FORMAT, run, tables | {"log": run.log})
            file["epochs/metric"].attrs.update(name=run.metric, higher_is_better=run.higher_is_better)
            if run.samples is not None:
                _write_array(file, "samples", run.samples, "pixel values")
    return buffer.getbuffer()


def read_result(path: Path) -> Run | CommRun:
    with _opened(path) as (file, root):
        result = (_read_comm if root["format"] == COMM_FORMAT else _read)(file, root, path)
        check_result(result)
    return _without_secrets(upgrade_run(result) if isinstance(result, Run) else result)


def read_run(path: Path) -> Run:
    if isinstance(result := read_result(path), CommRun):
        raise BadInput(f"{path} is from `mpibench comm`, and holds no training.")
    return result


def read_status(path: Path) -> str:
    with _opened(path) as (_, root):
        return str(root["status"])


@contextmanager
def _opened(path: Path) -> Iterator[tuple[h5py.File, dict[str, Any]]]:
    """Yields the open file with its root attributes."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise BadInput(f"{path} is not a regular file.")
        with path.open("rb") as raw, h5py.File(raw, "r") as file:  # through a file object, HDF5 takes no lock
            root = read_attributes(file.id)
            if root.get("format") not in (FORMAT, COMM_FORMAT):
                raise BadInput(f"{path} is an HDF5 file, but not an mpibench result.")
            if (version := root["format_version"]) > FORMAT_VERSION:
                raise BadInput(f"{path} has format version {version}, which is newer. Upgrade mpibench.")
            yield file, root
    except (PermissionError, FileNotFoundError) as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None
    except (
        OSError,
        KeyError,
        ValueError,
        TypeError,
        RuntimeError,
        MemoryError,
        msgspec.DecodeError,
    ) as error:
        raise BadInput(f"{path} is damaged, or is not an mpibench result ({error}).") from None


def _read(file: h5py.File, root: Mapping[str, Any], path: Path) -> Run:
    """Little is required, so that other programs can write the format and later versions can add to it."""
    described = _described(Run, file, root, path)
    ranks, steps = described["world_size"], read_columns(file.id, "steps", path)
    shape = steps["seconds"].shape
    if shape != (ranks, len(steps["warmup"])) or steps["warmup"].ndim != 1:
        raise ValueError("/steps/seconds is not ranks by steps")
    shapes = dict.fromkeys(("seconds", *PHASES), shape) | dict.fromkeys(("loss", "learning_rate"), shape[1:])
    filled = {name: np.broadcast_to(steps.get(name, np.nan), each) for name, each in shapes.items()}
    for column in dataclasses.fields(Steps):
        if column.default is None and column.name in steps:
            own_shape = shape if column.metadata.get("is_per_rank") else shape[1:]
            filled[column.name] = np.broadcast_to(steps[column.name], own_shape)
    epochs = read_columns(file.id, "epochs", path)
    metric = epochs.get("metric", np.empty(0))
    about = read_attributes(file["epochs/metric"].id) if "metric" in epochs else {}
    name = about.get("name", "")
    return Run(
        **described,
        steps=Steps(**filled, warmup=steps["warmup"].astype(bool)),
        epochs=Epochs(
            metric,
            epochs.get("end_step", np.arange(1, len(metric) + 1) * shape[1] // max(1, len(metric))),
            epochs.get("evaluation_seconds", np.full(len(metric), np.nan)),
        ),
        metric=str(name),
        higher_is_better=bool(about.get("higher_is_better", name in ("accuracy", "auc"))),
        samples=read_array(file["samples"].id, path) if "samples" in file else None,
        gradient_norms=_table(file, GradientNorms, "gradient_norms", path),
        log=_table(file, StepLog, "log", path),
    )


def _table(file: h5py.File, kind: Any, name: str, path: Path) -> Any:
    """Returns the table of this name, or None if the file lacks it."""
    if name not in file:
        return None
    columns = read_columns(file.id, name, path)
    return kind(*(columns[column.name] for column in dataclasses.fields(kind)))


def _read_comm(file: h5py.File, root: Mapping[str, Any], path: Path) -> CommRun:
    return CommRun(
        **_described(CommRun, file, root, path),
        collectives={name: _table(file, Sizes, name, path) for name in COLLECTIVES if name in file},
        pairs=_table(file, Pairs, "pairs", path),
    )


def _described(kind: type[Result], file: h5py.File, root: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Returns the root attributes, the groups and the ranks, which are stored alike in every kind of file."""
    found: dict[str, Any] = {"path": path}
    for name, field in stored_fields(kind, "attribute").items():
        if name in root or field.default is dataclasses.MISSING:
            found[name] = checked(root[name], field.type, name)
    for name, field in stored_fields(kind, "group").items():
        found[name] = checked_group(read_tree(file.id, name), field.type, name)
    found["ranks"] = Ranks.from_columns(found["world_size"], read_columns(file.id, "ranks", path))
    return found


def _write(file: h5py.File, kind: str, result: Result, tables: Mapping[str, Any]) -> None:
    names = [*stored_fields(type(result), "attribute"), *stored_fields(type(result), "group")]
    _write_tree(file, {"format": kind, "format_version": FORMAT_VERSION})
    _write_tree(file, {name: getattr(result, name) for name in names})
    for name, table in {**tables, "ranks": result.ranks}.items():
        if table:
            for column in dataclasses.fields(table):
                if (values := getattr(table, column.name)) is not None:
                    _write_array(file, f"{name}/{column.name}", values, **column.metadata)


def _write_array(
    file: h5py.File, name: str, values: np.ndarray, units: str, is_compressed: bool = False, **_: Any
) -> None:
    if units == "text":
        values = np.array([valid_text(text) for text in values], h5py.string_dtype())
    filters = {}
    if is_compressed and values.nbytes > _COMPRESSED_FROM_BYTES:
        filters = {"compression": "gzip", "compression_opts": 1, "shuffle": True}
    file.create_dataset(name, data=values, **filters).attrs["units"] = units


def _write_tree(group: h5py.Group, tree: Mapping[str, Any]) -> None:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            _write_tree(group.create_group(name), value)
        elif value is not None:
            group.attrs[name] = valid_text(value) if isinstance(value, str) else value


def _without_secrets(result: Kind) -> Kind:
    """It is applied on reading too, as the first release stored them."""
    changes: dict[str, Any] = {"command": redact_command(result.command)}
    changes["environment"] = redact_variables(result.environment)
    for name in stored_fields(type(result), "group"):
        if isinstance(group := getattr(result, name), Group):
            commands = [
                key for key, each in declarations(type(group)).items() if each.is_command and key in group
            ]
            if commands:
                changes[name] = group.replace(**{key: redact_command(str(group[key])) for key in commands})
    return dataclasses.replace(result, **changes)
