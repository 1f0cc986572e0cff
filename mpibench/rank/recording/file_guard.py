"""Lets a measured script write as it likes, but keeps each file that was there before it.

The script is stopped after a few steps, so what it saves then must not take the place of a trained model.
"""

import ipaddress
import os
import re
import secrets
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpibench.base.audit import listen, unheard
from mpibench.rank.recording.file_events import Access
from mpibench.runtime.watchdog.kept_files import FOLDER_NAME, NOTHING, in_every_store, place_in, put_back

_CACHES = re.compile(r"/(__pycache__|torchinductor_[^/]*|\.triton)/")  # their owners rewrite them at will
# A script may resume from these by itself, and its next real training would then go on from the measurement.
_CHECKPOINT = re.compile(
    r"(?i).*\.(pt|pth|pth\.tar|ckpt|safetensors|keras|weights\.h5|distcp|index|data-\d+-of-\d+)"
    r"|(.*checkpoint|.*ckpt|(global_)?step|iter|epoch)[-_=]?\d+|checkpoint|latest|latest_checkpoint.*"
)
_MOST_COPIED_BYTES = 2**30  # NumPy opens a mapped data set for writing, though it is only read


class FileGuard:
    def __init__(self, began: float, on_store: Callable[[Path], None]) -> None:
        """Files from before `began` are kept. `on_store` hears of each folder that may come to hold some."""
        self._began, self._on_store, self._process, self._folder = began, on_store, os.getpid(), Path.cwd()
        self.is_training = False
        self.keeps_all_output = False  # also new files of any name, and additions to old ones
        self._made_before_training: set[Path] = set()
        self._new: list[Path] = []  # the links that stand for new checkpoints
        self._clocks: dict[int, float] = {}  # by device, how far its server's clock is ahead
        self._name = secrets.token_hex(4)
        self._stores: list[Path] = []
        self._copied_bytes = 0
        self._is_over = False
        self._lock = threading.RLock()
        self._store_in(self._folder)
        os.register_at_fork(after_in_child=self._renew_lock)

    def before(self, path: Path, access: Access) -> None:
        """An OSError from here prevents the access."""
        if access is Access.READ or _CACHES.search(str(path)):
            return
        if access is Access.APPEND and self.keeps_all_output:
            access = Access.CHANGE
        path = _real(path.parent) / path.name if access is Access.REMOVE else _real(path)
        if access is Access.REMOVE and any(store in (path, *path.parents) for store in self._stores):
            raise PermissionError(f"{path} is the original of a file that the script has replaced")
        with self._lock:
            if not os.path.lexists(path) or path in self._made_before_training:
                self._note_if_output(path)
            elif access is not Access.APPEND:
                inside = path.rglob("*") if access is Access.REMOVE and not path.is_symlink() else ()
                for each in (path, *(each for each in inside if FOLDER_NAME not in each.parts)):
                    with suppress(FileNotFoundError):  # another rank has kept it, and is replacing it
                        self._keep_if_original(each, access)

    def begin_training(self) -> None:
        """A file that the script has made and still holds open is a log."""
        with self._lock, unheard():
            self.is_training = True
            if self._made_before_training:
                for descriptor in Path("/proc/self/fd").iterdir():
                    if (path := _real(descriptor)) in self._made_before_training:
                        self._note_if_output(path)

    def leave_new_checkpoints(self) -> None:
        """The script has finished its training, so they are real ones."""
        with self._lock, unheard():
            self.is_training = False
            for link in self._new:
                link.unlink(missing_ok=True)

    def put_back(self) -> None:
        with self._lock, unheard():
            self._is_over = True
            for store in self._stores:
                put_back(store)

    def _note_if_output(self, path: Path) -> None:
        if self.keeps_all_output and not self.is_training:  # it may be a log, or data that is downloaded
            self._made_before_training.add(path)
        is_unwanted = self.keeps_all_output or _CHECKPOINT.fullmatch(path.name)
        if self.is_training and not self._is_over and is_unwanted:
            with suppress(OSError):  # it is in a folder that is new itself
                store = self._store_for(path.parent)
                if not in_every_store(store, path):
                    place_in(store, path).parent.mkdir(parents=True, exist_ok=True)
                    place_in(store, path).symlink_to(NOTHING)
                    self._new.append(place_in(store, path))

    def _keep_if_original(self, path: Path, access: Access) -> None:
        found = path.lstat()
        is_file = stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)
        is_empty = not found.st_size and (access is not Access.REMOVE or "lock" in path.name.lower())
        if not (is_file or path.is_dir()) or is_empty or not self._was_there(path, found):
            return
        if self._is_over:
            raise PermissionError(f"the measurement is over, so {path} stays as it is")
        if is_file:
            self._keep(path, found, access)
        elif access is Access.REMOVE:
            place_in(self._store_for(path), path).mkdir(parents=True, exist_ok=True)

    def _was_there(self, path: Path, found: os.stat_result) -> bool:
        if found.st_dev not in self._clocks:
            self._clocks[found.st_dev] = 0
            with suppress(OSError), tempfile.TemporaryFile(dir=path.parent) as probe:
                self._clocks[found.st_dev] = os.fstat(probe.fileno()).st_mtime - time.time()
        ahead = self._clocks[found.st_dev]
        is_older = min(found.st_mtime, found.st_ctime) < self._began + ahead
        return is_older or found.st_mtime > time.time() + ahead + 5

    def _keep(self, path: Path, found: os.stat_result, access: Access) -> None:
        if access is not Access.REMOVE and not os.access(path, os.W_OK):
            return  # the script's own call is going to fail
        kept = place_in(self._store_for(path), path)
        kept.parent.mkdir(parents=True, exist_ok=True)
        can_replace = access is not Access.CHANGE and os.access(path.parent, os.W_OK)
        if can_replace and not os.path.lexists(kept):
            with suppress(OSError):  # it is on another file system, or on one without hard links
                os.link(path, kept, follow_symlinks=False)
                if kept.lstat().st_ino != found.st_ino:  # another rank was faster, and this is the script's
                    kept.unlink()
                    return
        if not os.path.lexists(kept):
            self._copy(path, kept, is_optional=access is Access.CHANGE)
        elif access is not Access.REMOVE and path.stat().st_nlink > 1:
            # The script must write to a new file, and not through a link to an original.
            with path.open("rb") as original:
                path.unlink()
                path.touch(stat.S_IMODE(found.st_mode))
                if access is Access.CHANGE:
                    with path.open("wb") as copy:
                        shutil.copyfileobj(original, copy)

    def _copy(self, path: Path, kept: Path, is_optional: bool) -> None:
        size = path.lstat().st_size
        if is_optional and self._copied_bytes + size > _MOST_COPIED_BYTES:
            return
        self._copied_bytes += size
        partial = self._store_for(path).with_suffix(f".{os.getpid()}.part")  # half a copy is never put back
        try:
            shutil.copy2(path, partial, follow_symlinks=False)
            partial.rename(kept)
        finally:
            partial.unlink(missing_ok=True)

    def _store_for(self, path: Path) -> Path:
        """It is on the same file system if possible, as a hard link then keeps a file at no cost."""
        device = path.lstat().st_dev
        # The outermost folder is the least likely to be removed by the script.
        for folder in (self._folder, *reversed(path.parents[:-1]), path):
            found = folder.stat()
            is_own = folder == self._folder or found.st_uid == os.getuid() or folder in (path.parent, path)
            if folder.is_dir() and found.st_dev == device and is_own and os.access(folder, os.W_OK):
                # Nobody would hear of a store that a forked worker made.
                return self._store_in(folder) if os.getpid() == self._process else self._stores[0]
        return self._stores[0]

    def _store_in(self, folder: Path) -> Path:
        store = folder / FOLDER_NAME / self._name
        if store not in self._stores:
            self._stores.append(store)
            self._on_store(store)
        return store

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()


def prevent_uploads() -> None:
    """From now on. A script that tidies up may copy its weights elsewhere, where no original can be kept."""

    def refuse(*arguments: Any) -> None:
        raise PermissionError(
            "mpibench has stopped the script after a few steps, so it may not start a program or open a "
            "network connection, which could replace a trained model."
        )

    def refuse_if_remote(connection: object, address: Any) -> None:
        with suppress(ValueError):
            if not isinstance(address, tuple) or ipaddress.ip_address(address[0]).is_loopback:
                return
        if address[0] != "localhost":
            refuse()

    for event in ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec"):
        listen(event, refuse)
    listen("socket.connect", refuse_if_remote)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # resolve() raises on a loop of links
