"""A step log is carried over to more replicas. The planted link carries 1 MB in 10 ms."""

import dataclasses

import pytest

from mpibench.results.step_log import Group
from tests.prediction.test_step_model import link, steps
from tests.support.runs import planted, with_phases, with_ranks
from tests.support.step_logs import Step, with_log

MB = 10**6


def gloo(**options):
    return dataclasses.replace(link(**options), sync="ddp")


def script(ranks, communication, **places):
    run = planted(ranks, nodes=ranks, sync="distributed", workload={"loop": "script"}, hardware={"cores": 1})
    return with_ranks(with_phases(run, compute=1.0, communication=communication), **places)


def test_only_the_groups_of_replicas_grow(advise):
    def step(rank):
        own = Step().work(1).blocking("allreduce", [rank & 2, rank | 1], 10 * MB, 0.1)
        return own.blocking("allreduce", [rank & 1, rank | 2], 40 * MB, 0.4)

    run = with_log(
        script(4, 0.5, data_rank=[0, 0, 1, 1], model_part=[0, 1, 0, 1]), [step(n) for n in range(4)]
    )
    assert steps(advise([run, gloo()], "--predict-at=16")) == pytest.approx([1.1 + 0.4 * 14 / 8], rel=2e-3)


def test_a_pipeline_keeps_its_bubble_while_its_replicas_exchange_more(advise):
    def step(rank):
        message, own = Group.of_message(rank & 2, rank | 1), Step()
        if rank & 1:
            own.blocking("recv", message, 0, 1).work(1)
        else:
            own.work(1).start("send", message, 0, 0)
        own.blocking("allreduce", [rank & 1, rank | 2], 40 * MB, 0.4)
        return own.blocking("barrier", range(4), 0, 0 if rank & 1 else 1)

    places = {"data_rank": [0, 0, 1, 1], "stage": [0, 1, 0, 1], "model_part": [0, 1, 0, 1]}
    run = with_log(script(4, 1.4, **places), [step(rank) for rank in range(4)])
    assert steps(advise([run, gloo()], "--predict-at=16")) == pytest.approx([2 + 0.4 * 14 / 8], rel=2e-3)


def test_one_replica_does_not_show_what_several_would_exchange(advise):
    logged = [Step().work(1).blocking("allreduce", [0, 1], 10 * MB, 0.1) for _ in range(2)]
    found = advise(
        [with_log(script(2, 0.1, data_rank=0, model_part=[0, 1]), logged), gloo()], "--predict-at=8"
    )
    assert (steps(found), "record --rehearse 8" in found["words"]) == ([], True)


def test_a_rate_limited_link_is_faster_after_each_pause(advise):
    own = Step().work(0.5).blocking("allreduce", [0, 1], 10 * MB, 0).blocking("allreduce", [0, 1], 10 * MB, 0)
    own.work(0.5).blocking("allreduce", [0, 1], 2 * MB, 0)
    run = script(2, 0)
    run = with_log(dataclasses.replace(run, settings=run.settings | {"rehearse": 2}), [own])
    limited = dataclasses.replace(gloo(), exchange={"burst_seconds": 0.03})
    assert steps(advise([run, limited])) == pytest.approx([1 + 0.07 + 0.1 + 0], rel=2e-3)


def test_a_rehearsal_gets_the_link_at_its_own_size(advise):
    own = Step()
    start = own.work(0.5).start("allreduce", range(16), 40 * MB)
    own.work(0.5).wait(start, 0).blocking("allgather", range(16), 16 * MB, 0)
    run = script(16, 0)
    run = with_log(dataclasses.replace(run, settings=run.settings | {"rehearse": 16}), [own])
    found = advise([run, gloo()])
    assert steps(found) == pytest.approx([0.5 + 0.75 + 0.15], rel=2e-3)
    assert [row["ranks"] for row in found["recommendations"][:1]] == [16]


def test_links_of_other_hardware_are_named_once_as_the_reason_for_no_prediction(advise):
    run = script(16, 0)
    own = Step().work(0.5).blocking("allreduce", range(16), 40 * MB, 0)
    run = with_log(dataclasses.replace(run, settings=run.settings | {"rehearse": 16}), [own])
    found = advise([run, with_ranks(gloo(), processor="NVIDIA H100")])
    assert steps(found) == []
    assert found["words"].count("The links that were given are of other hardware: NVIDIA H100") == 1


def test_a_rehearsed_job_is_charged_the_power_of_all_its_gpus(advise):
    run = script(16, 0, gpu_uuid="the one that ran")
    run = with_ranks(run, gpu_energy_joules=300 * run.seconds())
    own = Step().work(1).blocking("allreduce", range(16), MB, 0)
    run = with_log(dataclasses.replace(run, settings=run.settings | {"rehearse": 16}), [own])
    row = advise([run, gloo()], "--epochs=1", "--epoch-size=100000000")["recommendations"][0]
    assert row["joules"] == pytest.approx(16 * 300 * row["seconds"], rel=0.01)
