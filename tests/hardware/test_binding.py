"""Binding on a described machine: two sockets of four cores, whose hyperthreads are CPUs 8 to 15."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpibench.errors import BadInput
from mpibench.hardware.binding import boundaries, fill, fill_order, first_sockets, spread
from mpibench.hardware.cores import Core, format_cpu_list

NODE = {cpu: Core(cpu % 8 // 4, cpu % 8 // 4, cpu % 8) for cpu in range(16)}
# Other firmware alternates the sockets, or numbers hyperthreads side by side.
ALTERNATING = {cpu: Core(cpu % 2, cpu % 2, cpu % 8) for cpu in range(16)}
ADJACENT = {cpu: Core(cpu // 8, cpu // 8, cpu // 2 * 2) for cpu in range(16)}


def dealt(binding, ranks, threads=None, granted=NODE):
    return [format_cpu_list(binding(granted, rank, ranks, threads).cpus) for rank in range(ranks)]


def test_one_socket_fills_first_then_the_next_then_hyperthreads():
    assert [dealt(fill, 1, n)[0] for n in (1, 4, 6, 8, 10, 16)] == ["0", "0-3", "0-5", "0-7", "0-9", "0-15"]
    assert fill_order(ALTERNATING)[:10] == [0, 2, 4, 6, 1, 3, 5, 7, 8, 10]
    assert fill_order(ADJACENT)[:10] == [0, 2, 4, 6, 8, 10, 12, 14, 1, 3]
    assert dealt(fill, 3, 2) == ["0-1", "2-3", "4-5"]
    assert boundaries(NODE) == {"granted_cpus": "0-15", "socket_boundaries": [4, 8]}


def test_only_what_the_scheduler_granted_is_used():
    granted = {cpu: NODE[cpu] for cpu in (2, 3, 4, 10, 13)}
    assert fill_order(granted) == [2, 3, 4, 13, 10]
    assert boundaries(granted)["socket_boundaries"] == [2, 4]
    assert fill(granted, 0, 1, 6).oversubscribed


def test_jobs_go_round_the_numa_nodes_with_equal_shares():
    assert dealt(spread, 1) == ["0-7"]
    assert dealt(spread, 2) == ["0-3", "4-7"]
    assert dealt(spread, 3) == ["0-1", "4-5", "2-3"]
    assert dealt(spread, 10) == ["0", "4", "1", "5", "2", "6", "3", "7", "8", "12"]
    assert dealt(spread, 2, granted=first_sockets(NODE, 1)) == ["0-1", "2-3"]
    with pytest.raises(BadInput, match="has CPUs on 2"):
        first_sockets(NODE, 3)


@given(
    st.sampled_from([fill, spread]),
    st.sampled_from([NODE, ALTERNATING, ADJACENT]),
    st.frozensets(st.integers(0, 15), min_size=1),
    st.integers(1, 9),
    st.none() | st.integers(1, 4),
)
def test_shares_are_equal_disjoint_and_granted_or_else_flagged(binding, node, mask, ranks, threads):
    shares = [binding({cpu: node[cpu] for cpu in mask}, rank, ranks, threads) for rank in range(ranks)]
    assert all(share.cpus <= mask for share in shares)
    if ranks * (threads or 1) > len(mask):
        assert all(share.oversubscribed for share in shares)
    else:
        assert {(len(share.cpus), share.oversubscribed) for share in shares} == {(shares[0].threads, False)}
        assert len(set().union(*(share.cpus for share in shares))) == ranks * shares[0].threads
