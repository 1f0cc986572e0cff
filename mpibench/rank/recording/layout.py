"""Finds out which ranks share their samples, and which hold which part of the model.

docs/reference/layouts.md gives the rules.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mpibench.backends.watcher import Holdings, SeenData
from mpibench.base.grouping import group_by
from mpibench.results.step_log import Group
from mpibench.runtime.timeline.traffic import REDUCTIONS, Traffic


class Clues(NamedTuple):
    """What one rank tells the others."""

    data: SeenData = SeenData()
    weights: int = 0  # a digest of their content
    sizes: int = 0  # a digest of their sizes
    gathers_weights: bool = False
    split_over: frozenset[Group] = frozenset()
    forward: frozenset[tuple[str, Group]] = frozenset()
    stage_peers: frozenset[int] = frozenset()
    inner_peers: frozenset[int] = frozenset()

    @classmethod
    def of(cls, holdings: Holdings, steps: Sequence[Traffic]) -> "Clues":
        weights, are_gathered, split_over = holdings.weights
        return cls(
            holdings.data,
            hash(tuple(each.digest or 0 for each in weights)),
            hash(tuple(each.elements for each in weights)),
            are_gathered,
            split_over,
            frozenset(each for step in steps for each in step.forward),
            frozenset(each for step in steps for each in step.stage_peers),
            frozenset(each for step in steps for each in step.inner_peers),
        )


class Place(NamedTuple):
    """Of one rank."""

    data_rank: int  # ranks with the same one work on the same samples
    stage: int  # ranks with the same one do the same work
    model_part: int  # ranks with the same one are replicas
    model: int  # ranks with the same one hold one whole model together
    counts_samples: bool  # for all ranks that share them
    counts_tokens: bool


@dataclass(frozen=True)
class Layout:
    places: Sequence[Place]
    has_same_batches: bool  # some replicas are given the same samples
    merges_replicas: bool  # and those count as one data rank
    is_sure: bool

    @property
    def data_ranks(self) -> int:
        return 1 + max(place.data_rank for place in self.places)

    @property
    def splits_model(self) -> bool:
        return any(place.model_part for place in self.places)


class _Sets:
    """Disjoint sets of ranks."""

    def __init__(self, ranks: int) -> None:
        self._parents = list(range(ranks))

    def join(self, ranks: Iterable[int]) -> None:
        lowest, *others = sorted({self._lowest(rank) for rank in ranks})
        for rank in others:
            self._parents[rank] = lowest

    def are_one(self, ranks: Iterable[int]) -> bool:
        return len({self._lowest(rank) for rank in ranks}) == 1

    def members(self) -> list[list[int]]:
        return list(group_by(range(len(self._parents)), self._lowest).values())

    def _lowest(self, rank: int) -> int:
        while (parent := self._parents[rank]) != rank:
            self._parents[rank], rank = self._parents[parent], parent
        return rank


class _Exchange(NamedTuple):
    """A group that exchanges something in the forward pass, and whose ranks hold different weights."""

    ranks: list[int]
    operations: set[str]
    is_of_mesh: bool


def find_layout(
    clues: Sequence[Clues], merges_replicas: bool = True, shares_if_unsure: bool = False
) -> Layout:
    """Takes the clues of all ranks."""
    ranks = range(len(clues))
    sharing, pipelines = _Sets(len(clues)), _Sets(len(clues))
    for rank, own in enumerate(clues):
        pipelines.join([rank, *(peer for peer in own.stage_peers if peer in ranks)])
        sharing.join([rank, *(peer for peer in own.stage_peers | own.inner_peers if peer in ranks)])
    exchanges = _exchanges(clues)
    for ranks_that_share in (*_slices_of_one_batch(clues), *_tensor_parallel(clues, exchanges)):
        sharing.join(ranks_that_share)
    unsure = [
        each.ranks
        for each in exchanges
        if each.operations & REDUCTIONS and "alltoall" not in each.operations
        if not sharing.are_one(each.ranks)
    ]
    if shares_if_unsure:
        for members in unsure:
            sharing.join(members)

    models = _Sets(len(clues))
    for members in (*sharing.members(), *(each.ranks for each in exchanges)):
        models.join(members)
    repeats = [
        each for each in _same_inputs(clues, ranks) if _vary(clues[each[0]]) and not sharing.are_one(each)
    ]
    merged = [each for each in repeats if merges_replicas and clues[each[0]].data.has_loader]
    for members in merged:
        sharing.join(members)
    return Layout(_places(clues, sharing, pipelines, models), bool(repeats), bool(merged), not unsure)


def _exchanges(clues: Sequence[Clues]) -> list[_Exchange]:
    seen = [
        (rank, operation, group)
        for rank, own in enumerate(clues)
        for operation, group in own.forward
        if group in own.split_over or not (own.gathers_weights and operation == "allgather")
    ]
    found = []
    for group, calls in group_by(seen, lambda call: call[2]).items():
        members = sorted({rank for rank, _, _ in calls})
        is_of_mesh = group in clues[members[0]].split_over
        if is_of_mesh or len({clues[rank].weights for rank in members}) > 1:
            found.append(_Exchange(members, {operation for _, operation, _ in calls}, is_of_mesh))
    return found


def _tensor_parallel(clues: Sequence[Clues], exchanges: Sequence[_Exchange]) -> list[list[int]]:
    """Experts are reached by all-to-all, and their ranks have samples of their own."""
    found = []
    for each in exchanges:
        if "alltoall" in each.operations:
            found += [alike for alike in _same_inputs(clues, each.ranks) if _vary(clues[alike[0]])]
        elif each.is_of_mesh and "allreduce" in each.operations:
            found.append(each.ranks)
        else:
            found += _same_inputs(clues, each.ranks)
    return found


def _slices_of_one_batch(clues: Sequence[Clues]) -> list[list[int]]:
    sliced = (rank for rank, own in enumerate(clues) if own.data.whole is not None)
    groups = group_by(sliced, lambda rank: clues[rank].data.whole).values()
    return [each for each in groups if len({clues[rank].data.inputs for rank in each}) > 1]


def _same_inputs(clues: Sequence[Clues], ranks: Iterable[int]) -> list[list[int]]:
    fed = (rank for rank in ranks if clues[rank].data.inputs)
    return [each for each in group_by(fed, lambda rank: clues[rank].data.inputs).values() if len(each) > 1]


def _vary(clues: Clues) -> bool:
    """One constant batch is made up for a benchmark, and stands for samples of the rank's own."""
    return len(set(clues.data.inputs)) > 1


def _places(clues: Sequence[Clues], sharing: _Sets, pipelines: _Sets, models: _Sets) -> list[Place]:
    ranks = range(len(clues))
    position = {rank: n for members in pipelines.members() for n, rank in enumerate(members)}
    stages = _numbered({rank: (position[rank], clues[rank].sizes) for rank in ranks})
    in_meshes = _places_in_meshes(clues)
    model: dict[int, int] = {}
    parts: dict[int, int] = {}
    for number, members in enumerate(models.members()):
        model |= dict.fromkeys(members, number)
        parts |= _numbered({rank: (stages[rank], clues[rank].weights, *in_meshes[rank]) for rank in members})

    places = {}
    for data_rank, members in enumerate(sharing.members()):
        leader = next((rank for rank in members if clues[rank].data.inputs), members[0])
        sliced = [r for r in members if clues[r].data.whole is not None and stages[r] == stages[leader]]
        slices = group_by(sliced, lambda rank: clues[rank].data.inputs)
        token_owners = {alike[0] for alike in slices.values()} or {leader}
        for r in members:
            places[r] = Place(data_rank, stages[r], parts[r], model[r], r == leader, r in token_owners)
    return [places[rank] for rank in ranks]


def _places_in_meshes(clues: Sequence[Clues]) -> list[list[int]]:
    """Returns each rank's place in each group that its weights are split over."""
    seen: Counter[Group] = Counter()
    places = []
    for own in clues:
        places.append(sorted((group.size, seen[group]) for group in own.split_over))
        seen.update(own.split_over)
    return [[place for _, place in own] for own in places]


def _numbered(kinds: dict[int, Hashable]) -> dict[int, int]:
    """Returns the number of each rank's kind, in the order in which the kinds appear."""
    numbers: dict[Hashable, int] = {}
    return {rank: numbers.setdefault(kind, len(numbers)) for rank, kind in kinds.items()}
