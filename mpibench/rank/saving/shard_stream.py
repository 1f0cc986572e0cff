"""Moves the ranks' shards to and from rank 0, one tensor at a time, so that no rank ever holds them all."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mpibench.backends import Shards
from mpibench.runtime.watchdog import heartbeat
from mpibench.runtime.world import World

_MOST_BYTES = 2**30  # in one message, as MPI counts in 32 bits


class ShardStream:
    """Making one is collective. Only the replica that rank 0 belongs to is saved."""

    def __init__(self, shards: Shards, world: World, group: Any) -> None:
        self._shards, self._comm = shards, world.comm
        is_saved = self._is_saved = group.bcast(world.rank) == 0
        ranks = world.comm.gather((group.rank, is_saved, shards.sizes())) or []
        self._holders = [(rank, shard, sizes) for rank, (shard, _, sizes) in enumerate(ranks)]
        self._saved = [each for each in self._holders if ranks[each[0]][1]]

    @property
    def shard_bytes(self) -> list[int]:
        """Only rank 0 knows them."""
        return [sum(sizes) for _, _, sizes in self._saved]

    def send(self) -> None:
        """All other ranks call it while rank 0 collects."""
        if self._is_saved:
            for piece in range(len(self._shards.sizes())):
                for part in _parts(self._shards.read(piece)):
                    self._comm.Ssend(part, 0)  # rank 0 must not have to buffer it

    def collect(self) -> Iterator[np.ndarray]:
        """All shards in turn. The other ranks wait until it is exhausted."""
        for rank, _, sizes in self._saved:
            for piece, size in enumerate(sizes):
                content = np.empty(size, np.uint8) if rank else self._shards.read(piece)
                if rank:
                    for part in _parts(content):
                        self._comm.Recv(part, rank)
                heartbeat.beat()
                yield content

    def receive(self) -> None:
        """All other ranks call it while rank 0 distributes."""
        for piece, size in enumerate(self._shards.sizes()):
            content = np.empty(size, np.uint8)
            for part in _parts(content):
                self._comm.Recv(part, 0)
            self._shards.write(piece, content)

    def distribute(self, read: Callable[[int], bytes]) -> None:
        """`read` gives the next so many bytes of what was collected."""
        for _, shard, sizes in self._saved:
            ranks = [rank for rank, own, _ in self._holders if own == shard]
            for piece, size in enumerate(sizes):
                content = np.frombuffer(bytearray(read(size)), np.uint8)
                for rank, part in ((rank, part) for rank in ranks if rank for part in _parts(content)):
                    self._comm.Send(part, rank)
                if 0 in ranks:
                    self._shards.write(piece, content)
                heartbeat.beat()


def _parts(content: np.ndarray) -> list[np.ndarray]:
    return [content[start : start + _MOST_BYTES] for start in range(0, len(content), _MOST_BYTES)]
