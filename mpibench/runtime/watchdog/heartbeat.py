"""Counters in memory that a rank shares with its monitor, so that showing progress costs no system call."""

import mmap
import os
import tempfile
from functools import cache

POSITION, BEATS, STEPS = range(3)
_BYTES = 3 * 8


def map_counters(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, _BYTES)).cast("q")


@cache
def own_file() -> int:
    descriptor = memory_file()
    os.write(descriptor, bytes(_BYTES))  # a sparse file would crash on a full /dev/shm, and not raise
    return descriptor


def memory_file() -> int:
    """Avoids os.memfd_create, which Conda's Python lacks."""
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        return os.dup(file.fileno())


@cache
def own_counters() -> memoryview:
    return map_counters(own_file())


def renew() -> None:
    """Gives a forked process that becomes a rank its own counters, in place of its parent's."""
    own_file.cache_clear()
    own_counters.cache_clear()


def advance(by: int = 1) -> None:
    """At a point that all ranks pass equally often, so that the least count marks the one that is behind."""
    own_counters()[POSITION] += by


def beat() -> None:
    """Within work that ranks have unequal amounts of."""
    own_counters()[BEATS] += 1


def step_done(steps: int) -> None:
    advance()
    own_counters()[STEPS] = steps


class BeatOnImport:
    """For sys.meta_path. Frameworks import much of themselves late, which is slow on a shared disk."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        beat()
