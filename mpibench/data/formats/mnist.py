"""MNIST and Fashion-MNIST: IDX files, gzipped or not, or the mnist.npz that Keras leaves."""

import gzip
import math
import struct
from pathlib import Path

import numpy as np

from mpibench.data.formats.files import FETCH_AGAIN, NotThere, Records, first_file, reading
from mpibench.data.samples import Dataset, Images
from mpibench.errors import BadInput
from mpibench.workload.tasks import Task

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
# The two sets have the same file names, so their first labels are what tells them apart.
_FIRST_LABELS = {(5, 0, 4, 1, 9, 2, 1, 3): "mnist", (9, 0, 0, 3, 0, 2, 7, 2): "fashion-mnist"}


def read(name: str, place: Path, task: Task) -> Dataset:
    paths = [_find(place, file) for file in FILES]
    archive = first_file([place / f"{name}.npz", *([place] if place.suffix == ".npz" else [])])
    if any(paths):
        if missing := [file for file, path in zip(FILES, paths, strict=True) if path is None]:
            raise BadInput(
                f"{place} lacks {' and '.join(missing)} (gzipped or not). "
                f"Run `mpibench data fetch {name}` on a node with network."
            )
        found = [path for path in paths if path]
        train, held_out = _split(*found[:2]), _split(*found[2:])
    elif archive:
        with reading(archive), np.load(archive) as arrays:
            train, held_out = (_keras_split(archive, arrays, split) for split in ("train", "test"))
    else:
        raise NotThere(FILES[0])
    actual = _FIRST_LABELS.get(tuple(train.labels[:8].tolist()), name)
    warning = f"the files in {place} are {actual}, not {name}" if actual != name else None
    return Dataset(train, held_out, place, warning=warning)


def _find(folder: Path, file: str) -> Path | None:
    # Windows archivers and Kaggle write train-images.idx3-ubyte.
    return first_file(
        folder / (stem + end) for end in ("", ".gz") for stem in (file, file.replace("-idx", ".idx"))
    )


def _split(images_path: Path, labels_path: Path) -> Images:
    (count, height, width), content = _open_idx(images_path, 3)
    pixels: np.ndarray | Records
    if content is None:
        pixels = Records((images_path,), (count,), (height, width, 1), header_bytes=16)
    else:
        pixels = content.reshape(count, height, width, 1)
    _, labels = _open_idx(labels_path, 1)
    labels = np.fromfile(labels_path, np.uint8, offset=8) if labels is None else labels
    if len(labels) != count:
        raise BadInput(
            f"{images_path} has {count} images, but {labels_path.name} has {len(labels)} labels. "
            "They must come from the same set."
        )
    return Images(pixels, labels)


def _open_idx(path: Path, dimensions: int) -> tuple[tuple[int, ...], np.ndarray | None]:
    """The shape, and the content if it had to be unpacked."""
    header_bytes = 4 + 4 * dimensions
    with reading(path), path.open("rb") as file:
        packed = file.peek(2)[:2] == b"\x1f\x8b"  # not by name: browsers unpack a download and keep its .gz
        data = gzip.decompress(file.read()) if packed else file.read(header_bytes)
    size = len(data) if packed else path.stat().st_size
    if size < header_bytes or data[:4] != bytes([0, 0, 8, dimensions]):
        kind = "images" if dimensions == 3 else "labels"
        raise BadInput(f"{path} is truncated, or is not an IDX file of {kind}. {FETCH_AGAIN}")
    shape = struct.unpack_from(f">{dimensions}I", data, 4)
    if size != (promised := header_bytes + math.prod(shape)):
        fault = "truncated" if size < promised else "damaged"
        raise BadInput(f"{path} is {fault}: {size:,} bytes where its header says {promised:,}. {FETCH_AGAIN}")
    return shape, np.frombuffer(data, np.uint8, offset=header_bytes) if packed else None


def _keras_split(path: Path, arrays: np.lib.npyio.NpzFile, split: str) -> Images:
    pixels, labels = arrays[f"x_{split}"], arrays[f"y_{split}"].ravel()
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or labels.dtype.kind not in "iu":
        raise BadInput(f"{path} must hold grey images as bytes and whole-number labels, as Keras saves it.")
    if len(pixels) != len(labels):
        raise BadInput(f"{path} has {len(pixels)} {split} images, but {len(labels)} labels.")
    return Images(pixels[..., None], labels)
