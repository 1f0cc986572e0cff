"""What the readers share: finding files, naming a damaged one, and reading fixed-size records in place."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tarfile import TarError
from zipfile import BadZipFile

import numpy as np

from mpibench.errors import BadInput

FETCH_AGAIN = "Download or copy it again."


class NotThere(BadInput):
    """Nothing of this data set lies in a folder, so the search may go on elsewhere."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (PermissionError, FileNotFoundError) as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None
    except (OSError, EOFError, ValueError, KeyError, zlib.error, TarError, BadZipFile) as error:
        raise BadInput(f"{path} is truncated or damaged ({error}). {FETCH_AGAIN}") from None


def first_file(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.is_file()), None)


def visible(folder: Path) -> list[Path]:
    """A folder's entries in a fixed order, without .DS_Store, ._forks, __MACOSX and their like."""
    with reading(folder):
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


@dataclass(frozen=True)
class Records:
    """Images of one size, end to end in one or more files."""

    paths: tuple[Path, ...]
    counts: tuple[int, ...]
    image_shape: tuple[int, int, int]
    header_bytes: int = 0  # at the start of each file
    prefix_bytes: int = 0  # before each image
    planar: bool = False  # stored channel by channel

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self.counts), *self.image_shape)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        height, width, channels = self.image_shape
        size = self.prefix_bytes + height * width * channels
        records = np.empty((len(indices), size), np.uint8)
        first = 0
        for path, count in zip(self.paths, self.counts, strict=True):
            rows = np.flatnonzero((indices >= first) & (indices < first + count))
            if len(rows):
                # Neighbours in both the file and the result are read in one call.
                breaks = np.flatnonzero((np.diff(indices[rows]) != 1) | (np.diff(rows) != 1)) + 1
                with reading(path), path.open("rb", buffering=0) as file:
                    for start, end in zip([0, *breaks], [*breaks, len(rows)], strict=True):
                        target = records[rows[start] : rows[start] + end - start]
                        offset = self.header_bytes + (int(indices[rows[start]]) - first) * size
                        if os.preadv(file.fileno(), [target.data], offset) != target.size:
                            raise EOFError("it became shorter during the run")
            first += count
        pixels = records[:, self.prefix_bytes :]
        if self.planar:
            return np.ascontiguousarray(pixels.reshape(-1, channels, height, width).transpose(0, 2, 3, 1))
        return pixels.reshape(-1, height, width, channels)
