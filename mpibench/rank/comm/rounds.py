"""Which pairs are measured, and which of them at the same time. No rank has two partners in a round."""

import itertools
from collections.abc import Sequence

from mpibench.base.grouping import group_by
from mpibench.config.links import CROSS_NODE
from mpibench.hardware.cards import PATHS
from mpibench.results.arrays import Ranks

Pair = tuple[int, int]


def tournament(members: Sequence[int]) -> list[list[Pair]]:
    """The circle method: n - 1 rounds for an even n, and n for an odd one."""
    circle: list[int | None] = [*members, *[None] * (len(members) % 2)]
    rounds = []
    for _ in range(len(circle) - 1):
        facing = zip(circle[: len(circle) // 2], reversed(circle), strict=False)
        rounds.append([(min(a, b), max(a, b)) for a, b in facing if a is not None and b is not None])
        circle.insert(1, circle.pop())
    return [pairs for pairs in rounds if pairs]


def plan_rounds(ranks: Ranks, between: str) -> tuple[list[list[Pair]], dict[Pair, str]]:
    """Returns the pairs of each round, and each pair's link."""
    nodes = list(group_by(range(len(ranks.host)), lambda rank: ranks.host[rank]).values())
    if between == "nodes":
        rounds = []
        for rails in _without_shared_cards(ranks, _rails(ranks, nodes)):
            for each in itertools.zip_longest(*map(tournament, rails), fillvalue=[]):
                rounds.append(list(itertools.chain(*each)))
        return rounds, dict.fromkeys(itertools.chain(*rounds), CROSS_NODE)
    # Two pairs of a node would share its switches' uplinks, which slows SYS pairs and spares PIX ones.
    side_by_side = itertools.zip_longest(*(itertools.combinations(members, 2) for members in nodes))
    links = {
        (a, b): ranks.links[a].split(",")[members.index(b)]
        for members in nodes
        for a, b in itertools.combinations(members, 2)
    }
    return [list(filter(None, each)) for each in side_by_side], links


def _rails(ranks: Ranks, nodes: list[list[int]]) -> list[list[int]]:
    """Returns the ranks of each rail: the first GPU of every node, the second GPU of every node, and so on.

    One GPU sends through one card. Ranks on CPUs all use the same cards, so the first of a node is enough.
    """
    if not ranks.gpu_uuid[0]:
        return [[members[0] for members in nodes]]
    in_order = [sorted(members, key=lambda rank: ranks.gpu_number[rank]) for members in nodes]
    rails = [[rank for rank in rail if rank is not None] for rail in itertools.zip_longest(*in_order)]
    borrowers = {rank for members in nodes for rank in members if _borrows_card(ranks, rank, members)}
    return [rail for rail in rails if not borrowers.issuperset(rail)]


def _borrows_card(ranks: Ranks, rank: int, members: list[int]) -> bool:
    """Tells whether the rank's card belongs to a nearer GPU, beside which the rank would look slow."""
    if ranks.card_path[rank] in ("", "PIX", "PXB"):
        return False
    sharing = [other for other in members if ranks.card[other] == ranks.card[rank]]
    return any(PATHS.index(ranks.card_path[other]) < PATHS.index(ranks.card_path[rank]) for other in sharing)


def _without_shared_cards(ranks: Ranks, rails: list[list[int]]) -> list[list[list[int]]]:
    """Groups the rails that can be measured at once. The unknown cards of a node count as one card."""
    groups: list[list[list[int]]] = []
    busy: list[set[tuple[str, str]]] = []
    for rail in rails:
        cards = {(ranks.host[rank], ranks.card[rank]) for rank in rail}
        place = next((n for n, taken in enumerate(busy) if taken.isdisjoint(cards)), len(groups))
        if place == len(groups):
            groups.append([])
            busy.append(set())
        groups[place].append(rail)
        busy[place] |= cards
    return groups
