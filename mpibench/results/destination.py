"""Where a result goes: checked before training, written whole or not at all, and never over another."""

import itertools
import os
import re
import secrets
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mpibench.errors import BadInput, MpibenchError

SUFFIXES = (".h5", ".hdf5")


@dataclass(frozen=True)
class Destination:
    folder: Path
    name: str | None  # None: pick one

    def save(self, content: bytes | memoryview, label: str) -> Path:
        """If the name has been taken meanwhile, the result gets a number and is not lost."""
        stem = re.sub(r"[^\w.-]+", "_", label).lstrip(".")[:100]
        wanted = self.folder / (self.name or f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}.h5")
        partial = self.folder / f".{secrets.token_hex(8)}.part"
        try:
            with partial.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            return next(path for path in _numbered(wanted) if _publish(partial, path))
        except OSError as error:
            raise MpibenchError(f"could not save the result in {self.folder}: {error.strerror}.") from None
        finally:
            partial.unlink(missing_ok=True)


def check_destination(output: str) -> Destination:
    path = Path(output).expanduser().absolute()
    if path.suffix.lower() not in SUFFIXES or os.access(f"{path}/.", os.F_OK):
        check_folder(path)
        return Destination(path, None)
    if os.path.lexists(path):
        raise BadInput(f"{path} exists, and a result is never overwritten. Give another name, or a folder.")
    check_folder(path.parent)
    return Destination(path.parent, path.name)


def check_folder(folder: Path) -> None:
    """Makes it, and proves that it can be written to."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
            trial.write(bytes(4096))
            os.fsync(trial.fileno())  # NFS reports a full quota only now
    except OSError as error:
        cause = "a file of that name is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise BadInput(f"cannot write to {folder}: {cause}. Give --output another place.") from None


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


def _publish(partial: Path, path: Path) -> bool:
    try:
        os.link(partial, path)  # unlike a rename, it fails if the name is taken
    except FileExistsError:
        return False
    except OSError:  # a file system without hard links
        if os.path.lexists(path):
            return False
        partial.rename(path)
    return True
