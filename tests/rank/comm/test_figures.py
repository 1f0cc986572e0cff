import dataclasses
import itertools
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpibench.config.comm import CommSettings, parse_bytes
from mpibench.errors import BadInput
from mpibench.rank.comm.rounds import tournament
from mpibench.report.comm_tables import comm_section
from mpibench.results.arrays import Ranks
from mpibench.results.comm import Pairs, bandwidths
from tests.support.showcase import comm


def test_our_formulas_give_the_columns_of_real_nccl_tests_output(corpus):
    checked = 0
    for path in corpus.glob("collectives/*.txt"):
        text = path.read_text()
        ranks = len(re.findall(r"# +Rank", text)) or 32  # four DGX A100, by its source
        for words in (line.split() for line in text.splitlines() if re.match(r"\s*\d", line)):
            for microseconds, algbw, busbw in (map(float, words[at : at + 3]) for at in (-8, -4)):
                ours = bandwidths("allreduce", ranks, int(words[0]), microseconds / 1e6)
                # They print two decimals, from a time of four digits or more.
                assert [ours["algbw"] / 1e9, ours["busbw"] / 1e9] == pytest.approx(
                    [algbw, busbw], abs=0.006, rel=0.002
                )
                checked += 1
    assert checked > 100


def test_bus_bandwidth_of_the_other_collectives():
    assert bandwidths("allgather", 4, 800, 2) == {"algbw": 400, "busbw": 300}
    assert bandwidths("broadcast", 4, 800, 2) == {"algbw": 400, "busbw": 400}


@given(st.integers(2, 40))
def test_every_pair_meets_once_in_the_fewest_rounds(size):
    rounds = tournament(range(size))
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(size), 2))
    assert len(rounds) == size - 1 + size % 2
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) for pairs in rounds)


def pairs_of(size, seconds, link=lambda a, b: "cross-node"):
    rows = [
        (a, b, link(a, b), 100, seconds(a, b), 1, "ok" if seconds(a, b) > 0 else "timed out", math.nan)
        for a, b in itertools.combinations(range(size), 2)
    ]
    return Pairs(*map(np.array, zip(*rows, strict=True)))


@pytest.mark.parametrize(
    ("pairs", "slow", "suspects"),
    [
        (pairs_of(4, lambda a, b: 1 + a / 10), 0, []),
        (pairs_of(3, lambda a, b: 3 if 1 in (a, b) else 1), 2, [1]),
        (pairs_of(4, lambda a, b: 3 if b > 1 else 1), 5, [2, 3]),
        (pairs_of(8, lambda a, b: 3 if (a, b) == (2, 5) else 1), 1, []),
        (pairs_of(4, lambda a, b: math.nan if a == 0 else 1), 0, [0]),
        (
            pairs_of(4, lambda a, b: 1 if a ^ b == 1 else 9, lambda a, b: "PIX" if a ^ b == 1 else "SYS"),
            0,
            [],
        ),
    ],
)
def test_the_odd_one_out_is_found_within_its_class(pairs, slow, suspects):
    assert (pairs.slow().sum(), pairs.suspects()) == (slow, suspects)


def test_a_link_that_failed_is_named_though_one_of_its_ends_is_the_odd_one_out():
    pairs = pairs_of(3, lambda a, b: {(0, 2): math.nan, (1, 2): 9}.get((a, b), 1))
    assert comm_section(comm("cross-node", ranks=3, nodes=3, pairs=pairs)).findings == [
        "n2 GPU2 is the likely cause: its links are slow or failed. "
        "They have 6% of the bandwidth of the others.",
        "The link from n0 GPU0 to n2 GPU2: timed out.",
    ]


def test_sizes_reach_the_largest_and_an_allgathers_divide_among_the_ranks():
    request = CommSettings((), parse_bytes("", "8"), parse_bytes("", "1 KiB"), 10, None, 1)
    assert (request.sizes("allreduce", 3), request.sizes("allgather", 3)) == (
        [8, 80, 800, 1024],
        [12, 72, 792, 1020],
    )
    with pytest.raises(BadInput, match="4 bytes to 4G"):
        parse_bytes("--max-bytes", "1T")


def test_a_pair_from_a_slow_spell_is_judged_by_its_control():
    pairs = pairs_of(3, lambda a, b: 3 if a == 0 else 1)
    pairs.control_seconds[:2] = 2.9, 1
    assert list(pairs.slow()) == [False, True, False]


def test_bus_bandwidth_above_the_line_rate_stands_beside_the_algorithms_below_it():
    """Two nodes of eight ranks, whose buffer crosses a link of 12.5 GB/s once in each direction."""
    run = comm("cross-node", latency=0, bandwidth=12e9)
    hosts = Ranks.from_rows([{"host": f"n{rank // 8}", "process_seconds": 1.0} for rank in range(16)])
    table = comm_section(dataclasses.replace(run, world_size=16, ranks=hosts)).tables[0]
    assert {"algbw", "busbw"} <= {column.key for column in table.columns}
    assert (table.rows[-1]["algbw"], table.rows[-1]["busbw"]) == pytest.approx((12e9, 22.5e9))
