"""A planted fault is named as the first cause, with the saving that follows from its size."""

import dataclasses
import json

import numpy as np
import pytest

from mpibench import api
from mpibench.cli import main
from tests.support.runs import planted, save, with_phases, with_ranks
from tests.support.step_logs import Step, gpipe, in_lockstep, with_log

TURNS = np.array([[1, 0] * 5, [0, 1] * 5])  # two ranks take turns in ten steps


def script(ranks=2, workload=None, **phases):
    run = planted(ranks, sync="ddp", workload={"loop": "script", **(workload or {})})
    return with_phases(run, **{"compute": 1.0, "communication": 0.01} | phases)


def with_steps(run, **columns):
    """Each column has a value for each measured step."""
    padded = {
        name: np.pad(own, [(0, 0)] * (np.ndim(own) - 1) + [(2, 0)], "edge") for name, own in columns.items()
    }
    return dataclasses.replace(run, steps=dataclasses.replace(run.steps, **padded))


def causes(*runs):
    found = api.report(runs).tables["causes"]
    return [(row["cause"], row["ranks"], pytest.approx(row["saving"], abs=0.011)) for row in found]


def words(*runs):
    row = api.report(runs).tables["causes"][0]
    return f"{row['evidence']} {row['change']}"


def test_a_healthy_run_has_no_cause_and_says_how_well_it_was_replayed():
    run = script(4, compute=np.random.default_rng(0).normal(1, 0.01, (4, 10)), data=0.02)
    found = api.report(run).tables
    assert (found["causes"], found["next_steps"]) == ([], [])
    assert "No cause stands out" in found["summary"][0]["answer"]
    assert "The replay is within 0.1% of the measured step" in found["summary"][0]["answer"]


def test_a_cause_of_unknown_cost_is_in_the_answer():
    found = api.report(with_ranks(script(), host_bound=1.0)).tables
    assert [row["cause"] for row in found["causes"]] == ["host"]
    assert "Time is lost to waiting for the host" in found["summary"][0]["answer"]
    assert "No cause" not in found["summary"][0]["answer"]


def test_a_rank_with_a_slow_loader_is_late_and_the_data_of_the_others_is_no_cause():
    run = script(3, data=[[0], [1], [0]])
    assert causes(run) == [("late_rank", [1], 0.5)]
    assert "Rank 1 on n0" in words(run)
    assert "in waiting for data" in words(run)


def test_a_rank_that_is_late_only_now_and_then_is_named():
    assert causes(script(compute=1 + np.array([[0] * 10, [1, 0, 0] * 3 + [0]]))) == [
        ("late_rank", [1], 3 / 13)
    ]


def test_ranks_that_are_late_in_turns_for_no_seen_reason_are_jitter():
    assert causes(script(compute=1 + 2 * TURNS)) == [("jitter", [], 1 / 3)]


@pytest.mark.parametrize("column", ["rank_tokens", "rank_elements"])
@pytest.mark.parametrize(("more", "ranks"), [(TURNS, []), (np.array([[0] * 10, [1] * 10]), [1])])
def test_a_rank_with_more_tokens_is_no_slow_hardware(column, more, ranks):
    run = with_steps(script(compute=1 + 2 * more), **{column: 100 + 200 * more})
    assert causes(run) == [("uneven_batches", ranks, 1 / 3)]
    assert not api.report(run).tables["stragglers"]


def test_a_few_more_tokens_do_not_excuse_a_slow_rank():
    run = with_steps(script(compute=[[1], [2]]), rank_tokens=np.repeat([[100], [102]], 10, axis=1))
    # Two more tokens in a hundred may explain 4% of its time.
    assert causes(run) == [("late_rank", [1], 0.47)]


def test_garbage_collection_is_named_and_not_the_ranks_that_it_delays():
    run = with_steps(script(compute=1 + TURNS), garbage_collection=1.0 * TURNS)
    assert causes(run) == [("garbage_collection", [], 0.5)]


def test_garbage_collection_that_a_gpu_does_not_wait_for_is_no_cause():
    assert causes(with_ranks(with_steps(script(), garbage_collection=0.5 * TURNS), device="cuda")) == []


@pytest.mark.parametrize(("seconds", "expected"), [(0.6, [("own_code", [], 0.6)]), (0.2, [])])
def test_code_between_the_passes_is_a_cause_if_it_is_more_than_a_loss(seconds, expected):
    assert causes(with_steps(script(), own_code=np.full((2, 10), seconds))) == expected


def test_an_exchange_in_every_pass_is_named_with_the_passes_to_wrap():
    run = script(workload={"passes": 4, "gradient_bytes": 2**20}, communication=1)
    run = with_log(run, in_lockstep(np.full((2, 4), 0.25), 0.25))
    assert causes(run) == [("no_sync", [], 3 / 8), ("link", [], 1 / 8)]
    assert (
        "All 4 passes of a step exchange gradients, 1 MiB each time. Wrap the first 3 in no_sync()."
        in words(run)
    )


def test_the_exchanges_of_tensor_parallelism_are_not_taken_for_gradients_or_for_metrics():
    run = script(workload={"passes": 4, "gradient_bytes": 2**14}, communication=1)
    run = with_ranks(with_log(run, in_lockstep(np.full((2, 16), 1 / 16), 1 / 16, 2**12)), data_rank=0)
    assert causes(run) == [("link", [], 0.5)]


def test_many_metrics_are_named_with_their_size():
    steps = [Step().work(1), Step().work(1)]
    for step in steps * 40:
        step.blocking("allreduce", [0, 1], 4, 0.025)
    run = with_log(script(communication=1), steps)
    assert causes(run) == [("small_collectives", [], 39 / 80)]
    assert "40 small collectives, mostly allreduce of 4 bytes" in words(run)


def test_each_step_is_replayed_with_the_log_of_its_kind():
    is_fifth = np.arange(10) % 5 == 1
    run = with_steps(script(communication=5 * is_fifth), waits=2 * is_fifth)
    run = with_log(run, [Step().work(1), Step().work(1)], in_lockstep([[1], [1]], 5), weights=[8, 2])
    assert causes(run) == [("link", [], 0.5)]
    assert api.report(run).tables["replays"][0]["error"] == pytest.approx(0, abs=0.002)


def test_a_pipeline_has_its_bubble_and_its_longest_stage():
    run = with_log(script(compute=[[12], [36]], communication=3), gpipe([1, 3], 4))
    assert causes(with_ranks(run, stage=[0, 1], data_rank=0)) == [("uneven_stages", [1], 9 / 39)]
    run = with_log(script(compute=6, communication=3), gpipe([1, 1], 2))
    assert causes(with_ranks(run, stage=[0, 1], data_rank=0)) == [("pipeline_bubble", [], 1 / 3)]


def test_savings_are_shares_of_the_wall_time_with_the_pauses_that_recur():
    pauses = np.array([0, 0, 10.0, 0, 0] * 2)
    run = with_steps(script(data=1), paused=pauses, checkpoints=pauses)
    assert causes(run) == [("checkpoints", [], 0.5), ("data", [], 0.25)]
    once = pauses * (np.arange(10) < 5)
    assert causes(with_steps(script(data=1), paused=once, checkpoints=0 * once)) == [("data", [], 0.5)]


def test_replicas_with_the_same_samples_lead_the_report():
    run = dataclasses.replace(script(data=9), flags={"same_batches": "they do"})
    found = api.report(with_ranks(run, data_rank=0)).tables
    assert [row["cause"] for row in found["causes"]] == ["same_batches", "data"]
    assert "same samples" in found["summary"][0]["answer"]
    assert "DistributedSampler" in found["next_steps"][0]["finding"]


def test_tcp_beside_rdma_is_named_in_place_of_the_link():
    run = dataclasses.replace(script(communication=1), flags={"sockets_beside_rdma": "it is"})
    assert causes(run) == [("socket_transport", [], 0.5)]


def test_a_replay_that_misses_the_measured_step_makes_no_claim():
    found = api.report(with_log(script(data=1, communication=2), in_lockstep([[1], [1]], 0.01))).tables
    assert (found["causes"], found["replays"][0]["reproduced"]) == ([], False)
    assert "The replay is 50% off the measured step, so no cause" in found["summary"][0]["answer"]


def test_time_whose_phases_were_not_seen_is_not_blamed_on_the_script():
    run = script(communication=1)
    run.steps.sync[:] = np.nan
    assert causes(run) == []


def test_the_trace_for_viewing_has_the_logged_collectives(tmp_path):
    run = with_log(script(compute=[[1], [3]], communication=1), in_lockstep([[1], [3]], 1))
    assert main(["report", str(save(tmp_path / "in", run)), "--trace", str(tmp_path / "trace.json")]) == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    calls = [(each["pid"], each["ph"], each["ts"]) for each in events if each["name"] == "allreduce"]
    assert calls == [(1, "b", 1e6), (1, "e", 4e6), (2, "b", 3e6), (2, "e", 4e6)]
