"""Notes the user's files that a script reads, so that an edit to any of them is noticed later."""

import json
import os
from collections import Counter
from pathlib import Path

from mpibench.base.fingerprints import ABSENT, CHANGED, fingerprint
from mpibench.base.secret_forms import names_credential
from mpibench.rank.inputs import is_installed
from mpibench.rank.recording.file_events import Access
from mpibench.runtime.watchdog.heartbeat import memory_file

# What became of a file: one of these, or the fingerprint that an input had before the script rewrote it.
# Where ranks differ, the later one counts, and a fingerprint counts most.
Use = str
READ, WRITTEN = "read", "written"
USES = ABSENT, READ, CHANGED, WRITTEN
# People edit these. Any other file that appears during a launch was made by the script, such as a cache.
_EDITED = (".py", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".json")
_MOST_OF_A_KIND, _MOST_FILES = 200, 2000  # a data set may have millions


class ScriptFiles:
    def __init__(self, folders: list[Path], began: float) -> None:
        """`folders` are those in which the user edits files."""
        self._folders = folders
        self._began = began
        self._seen: set[tuple[Path, bool]] = set()
        self._kinds: Counter[tuple[str, bool]] = Counter()
        # A loader's forked workers add their lines too.
        self._log = os.open(f"/proc/self/fd/{memory_file()}", os.O_RDWR | os.O_APPEND)

    def before(self, path: Path, access: Access) -> None:
        if path.parent.name == "__pycache__" and access is Access.READ:
            path = path.parent.with_name(f"{path.name.partition('.')[0]}.py")
        writes = access is not Access.READ
        is_full = self._kinds[path.suffix, writes] >= _MOST_OF_A_KIND and path.suffix != ".py"
        if is_full or (path, writes) in self._seen or len(self._seen) >= _MOST_FILES or is_installed(path):
            return
        self._seen.add((path, writes))
        self._kinds[path.suffix, writes] += 1
        state, use = _state(path), WRITTEN if writes else None
        was_used = access is Access.CHANGE or (access is not Access.APPEND and (path, False) in self._seen)
        if writes and was_used and state and state[0] and state[1] / 1e9 < self._began:
            use = fingerprint(path) or WRITTEN  # this content is put back afterwards
        os.write(self._log, f"{json.dumps([os.path.normpath(path), use, state])}\n".encode())

    def uses(self) -> dict[str, Use]:
        found: dict[str, Use] = {}
        for line in os.pread(self._log, os.fstat(self._log).st_size, 0).split(b"\n")[:-1]:
            name, use, state = json.loads(line)
            if use := use or self._use(Path(name), state):
                found = _with(found, name, use)
        return found

    def _use(self, path: Path, opened: list[int] | None) -> Use | None:
        is_near = any(folder != Path.home() and path.is_relative_to(folder) for folder in self._folders)
        # A short password could be guessed from the fingerprint of its file.
        if names_credential(path.stem) and path.suffix != ".py":
            return None
        if str(path).startswith(f"{Path.home()}/.") and not is_near:  # such as .netrc
            return None
        is_edited = path.suffix in _EDITED and any(map(path.is_relative_to, self._folders))
        now = _state(path)
        if not opened:
            return ABSENT if is_edited and not now else None
        if not now or (opened[1] / 1e9 >= self._began and not is_edited):
            return None
        return READ if now == opened else CHANGED


def merged_uses(first: dict[str, Use], second: dict[str, Use]) -> dict[str, Use]:
    """Merges the files that two ranks have used."""
    both = dict(first)
    for name, use in second.items():
        if name in both or len(both) < _MOST_FILES:
            _with(both, name, use)
    return both


def _with(uses: dict[str, Use], name: str, use: Use) -> dict[str, Use]:
    uses[name] = max(
        use, uses.get(name, use), key=lambda each: USES.index(each) if each in USES else len(USES)
    )
    return uses


def _state(path: Path) -> list[int] | None:
    try:
        found = path.stat()
        return [found.st_size, found.st_mtime_ns] if path.is_file() else None
    except OSError:
        return None
