"""Turns a rank's share of the order into batches, reading ahead where the data is streamed."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from mpibench.config.shape import shared_by
from mpibench.data.order import Order, held_out_shares
from mpibench.data.samples import Dataset
from mpibench.workload.tasks import Batch, Task

Share = tuple[int, np.ndarray]
T = TypeVar("T")
_HELD_OUT_SEED = 2**31  # beyond any --seed: every run is judged on the same noise


@dataclass(frozen=True)
class Feed:
    dataset: Dataset
    task: Task
    order: Order
    rank: int
    ranks: int
    passes: int  # per step, for gradient accumulation
    loaders: int  # 0 gathers in the training thread, which is quickest from memory

    def training(
        self, steps: int, upload: Callable[[Batch], Any] = lambda batch: batch, first: int = 0
    ) -> Iterator[list[Any]]:
        """Yields one batch per pass for each step. The thread that reads a batch also uploads it."""

        def read(share: Share) -> list[Any]:
            return [upload(batch) for batch in self._step_batches(share)]

        shares = itertools.islice(self.order.shares(self.rank, self.ranks), first, steps)
        # Reading stops at an epoch's end, or the pause that follows would hide the next one's first reads.
        length = steps if self.order.endless else self.order.steps_per_epoch
        for start in range(first - first % length, steps, length):
            epoch = itertools.islice(shares, start + length - max(start, first))
            yield from _read_ahead(read, epoch, self.loaders)

    def held_out(self) -> Iterator[Batch]:
        size = shared_by(self.ranks, self.order.global_batch_size).batch_size // self.passes
        shares = held_out_shares(len(self.dataset.held_out), size, self.rank, self.ranks)
        return _read_ahead(self.held_out_batch, shares, self.loaders)

    def held_out_batch(self, share: Share) -> Batch:
        return self.task.batch(self.dataset.held_out.take(share[1]), _HELD_OUT_SEED, share[0])

    def _step_batches(self, share: Share) -> list[Batch]:
        position, indices = share
        size = len(indices) // self.passes
        return [
            self.task.batch(self.dataset.train.take(indices[at : at + size]), self.order.seed, position + at)
            for at in range(0, len(indices), size)
        ]


def _read_ahead(read: Callable[[Share], T], shares: Iterator[Share], threads: int) -> Iterator[T]:
    if not threads:
        yield from map(read, shares)
        return
    with ThreadPoolExecutor(threads, "mpibench-loader") as pool:
        pending = deque(pool.submit(read, share) for share in itertools.islice(shares, 2 * threads))
        while pending:
            pending.extend(pool.submit(read, share) for share in itertools.islice(shares, 1))
            yield pending.popleft().result()
