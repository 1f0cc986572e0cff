"""CIFAR-10: the binary or the Python version, packed or unpacked."""

import codecs
import io
import pickle
import tarfile
from pathlib import Path
from typing import Any

import numpy as np

from mpibench.data.formats.files import FETCH_AGAIN, NotThere, Records, first_file, reading
from mpibench.data.samples import Dataset, Images
from mpibench.errors import BadInput
from mpibench.workload.tasks import Task

_TRAIN = tuple(f"data_batch_{number}" for number in range(1, 6))
_TEST = ("test_batch",)
_ARCHIVES = ("cifar-10-binary.tar.gz", "cifar-10-python.tar.gz", "cifar-10-batches-py.tar.gz")
_RECORD_BYTES = 1 + 3 * 32 * 32


def read(name: str, place: Path, task: Task) -> Dataset:
    for suffix in (".bin", ""):
        paths = {batch: place / (batch + suffix) for batch in _TRAIN + _TEST}
        if present := [batch for batch, path in paths.items() if path.is_file()]:
            _require_all(place, present)
            split = _in_place if suffix else lambda files: _joined([_batch(p, _bytes(p)) for p in files])
            return Dataset(split([paths[b] for b in _TRAIN]), split([paths[b] for b in _TEST]), place)
    archive = first_file([place, *(place / file for file in _ARCHIVES)])
    if archive is None:
        raise NotThere(f"{_TRAIN[0]} or {_ARCHIVES[0]}")
    batches = {}
    with reading(archive), tarfile.open(archive) as members:
        for member in members:
            path = Path(member.name)
            if path.stem in _TRAIN + _TEST and (file := members.extractfile(member)):
                batches[path.stem] = _batch(archive / path.name, file.read())
    _require_all(archive, list(batches))
    return Dataset(_joined([batches[b] for b in _TRAIN]), _joined([batches[b] for b in _TEST]), archive)


def _require_all(place: Path, present: list[str]) -> None:
    if missing := [batch for batch in _TRAIN + _TEST if batch not in present]:
        raise BadInput(f"{place} lacks {', '.join(missing)}. Run `mpibench data fetch cifar10`.")


def _bytes(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes()


def _in_place(paths: list[Path]) -> Images:
    labels = [_batch(path, _bytes(path))[1].copy() for path in paths]
    pixels = Records(tuple(paths), tuple(map(len, labels)), (32, 32, 3), prefix_bytes=1, planar=True)
    return Images(pixels, np.concatenate(labels))


def _joined(batches: list[tuple[np.ndarray, np.ndarray]]) -> Images:
    pixels, labels = map(np.concatenate, zip(*batches, strict=True))
    return Images(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels)


def _batch(path: Path, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Rows of 3072 bytes, and their labels."""
    if path.suffix == ".bin":
        if not content or len(content) % _RECORD_BYTES:
            raise BadInput(f"{path} is truncated: it ends inside an image. {FETCH_AGAIN}")
        records = np.frombuffer(content, np.uint8).reshape(-1, _RECORD_BYTES)
        return records[:, 1:], records[:, 0]
    try:
        loaded = _InertUnpickler(io.BytesIO(content), encoding="bytes").load()
        batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in loaded.items()}
        pixels = np.frombuffer(batch["data"].state[-1], np.uint8).reshape(-1, _RECORD_BYTES - 1)
        labels = np.array(batch["labels"], np.int64)
    except (pickle.UnpicklingError, EOFError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise BadInput(f"{path} is truncated, or is not a CIFAR-10 batch ({error}). {FETCH_AGAIN}") from None
    if labels.shape != (len(pixels),):
        raise BadInput(f"{path} has {len(pixels)} images, but {labels.size} labels. {FETCH_AGAIN}")
    return pixels, labels


class _Inert:
    """Stands in for a NumPy array or type, and only keeps what the pickle hands it."""

    def __init__(self, *arguments: object) -> None:
        self.state: Any = arguments[:1]  # protocol 5 passes an array's bytes first

    def __setstate__(self, state: object) -> None:
        self.state = state  # earlier protocols pass them last


class _InertUnpickler(pickle.Unpickler):
    """Builds dicts, lists and bytes, and never runs code that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
        ):
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes under protocol 2
            return lambda text, _: codecs.encode(text, "latin1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
