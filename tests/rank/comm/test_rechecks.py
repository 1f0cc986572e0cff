"""Which pairs are measured again. One process stands for four nodes, and their times are given."""

from collections import Counter
from types import SimpleNamespace

import pytest

from mpibench.rank.comm import pairwise
from mpibench.results.arrays import Ranks


class EveryRank:
    def __eq__(self, other):
        return True

    __hash__ = None


@pytest.fixture
def measure(monkeypatch):
    def measured(first_times, true_times):
        calls = Counter()

        def within(timeout, backend, world, pair, tag, size):
            calls[pair] += 1
            seconds = true_times.get(pair, 1.0)
            return pairwise._Outcome(first_times.get(pair, seconds) if calls[pair] == 1 else seconds, 0, "ok")

        monkeypatch.setattr(pairwise, "_within", within)
        monkeypatch.setattr(pairwise, "_sleeping_barrier", lambda world: None)
        world = SimpleNamespace(rank=EveryRank(), comm=SimpleNamespace(allgather=lambda own: [own]))
        ranks = Ranks.from_columns(4, {"host": ["n1", "n2", "n3", "n4"]})
        request = SimpleNamespace(sizes=lambda *_: [2**20], pair_timeout=60)
        return pairwise.measure_pairs(None, world, ranks, "nodes", request, lambda: None)

    return measured


def test_a_healthy_node_is_not_named_when_a_second_measurement_raises_the_yardstick(measure):
    disturbed = {(0, 1): 5.0, (0, 3): 2.5, (1, 3): 2.5}
    pairs = measure(disturbed, dict.fromkeys([(0, 2), (1, 2), (2, 3)], 30.0))
    assert pairs.suspects() == [2]
    assert pairs.seconds.tolist() == [1, 30, 1, 30, 1, 30]


def test_a_slow_link_that_a_disturbed_first_pass_hid_is_confirmed(measure):
    disturbed = {(0, 1): 5.0} | dict.fromkeys([(0, 2), (0, 3), (1, 2), (1, 3)], 2.5)
    pairs = measure(disturbed, {(2, 3): 2.5})
    assert pairs.slow().tolist() == [False] * 5 + [True]
    assert pairs.control_seconds[-1] == 1
