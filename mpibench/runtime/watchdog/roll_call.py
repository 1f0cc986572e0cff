"""Finds the ranks that never joined. Until MPI has started, monitors can reach each other only through files.

Each rank leaves a file in a hidden folder when it starts, and removes it once the ranks are connected.
A monitor must claim the folder before it speaks, so the job ends with one message.
"""

import os
import shutil
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mpibench.runtime.watchdog.diagnosis import name_ranks

JOINING = "waiting for all ranks to start MPI"


class RollCall(NamedTuple):
    folder: str
    rank: int
    size: int

    def answer(self) -> bool:
        """Notes that this rank has started. Returns False if the folder cannot be written."""
        with suppress(OSError):
            Path(self.folder).mkdir(exist_ok=True)
            Path(self.folder, f"{self.rank}.started").write_text(f"{socket.gethostname()} {os.getpid()}")
            return True
        return False

    def keep_waiting(self) -> None:
        """In the monitor, once its rank has waited long for the others. A dead rank has no such file."""
        with suppress(OSError):
            Path(self.folder, f"{self.rank}.waiting").touch()

    def leave(self) -> None:
        with suppress(OSError):
            for state in ("started", "waiting"):
                Path(self.folder, f"{self.rank}.{state}").unlink(missing_ok=True)
            Path(self.folder).rmdir()

    def claim(self) -> dict[str, str] | None:
        """The content of each file. None if another monitor has claimed it, and so has spoken."""
        try:
            own = Path(self.folder).rename(f"{self.folder}-{self.rank}")
            files = {path.name: path.read_text() for path in own.iterdir()}
        except OSError:
            return None
        shutil.rmtree(own, ignore_errors=True)
        return files

    def missing(self, files: dict[str, str], state: str) -> list[int]:
        """The ranks that have not reached that state, and those of this node that have died since."""

        def is_dead(rank: int) -> bool:
            host, _, pid = files.get(f"{rank}.started", "").partition(" ")
            return host == socket.gethostname() and not _is_running(pid)

        return [rank for rank in range(self.size) if f"{rank}.{state}" not in files or is_dead(rank)]

    def name(self, missing: list[int], files: dict[str, str]) -> str:
        if len(missing) == 1 and (host := files.get(f"{missing[0]}.started", "").partition(" ")[0]):
            return f"rank {missing[0]} on {host}"
        hosts = {content.partition(" ")[0] for content in files.values() if content}
        if len(missing) > 1 and len(hosts) == 1:
            shared = Path(self.folder).parent
            return f"{name_ranks(missing)} (or some of them, if the nodes do not share {shared})"
        return name_ranks(missing)


def _is_running(pid: str) -> bool:
    with suppress(OSError):
        return (
            not pid
            or Path("/proc", pid, "stat").read_text(errors="replace").rpartition(") ")[2][:1] not in "ZX"
        )
    return False
