"""The recommended job would run, learn and be accepted. Where the evidence cannot decide, advice says so."""

import dataclasses
import json
import re

import numpy as np
import pytest

from mpibench import api
from mpibench.results.arrays import Epochs
from mpibench.results.failure import Failure, write_failure
from tests.advice.test_requests import choices
from tests.prediction.test_step_model import link
from tests.support.runs import planted, save, with_phases, with_ranks

IMAGENET = "--epochs=90", "--epoch-size=1281167"
HEADER = "model,GPUs,nodes,batch_size,img/s\n"
RECIPE = {"lr": 0.02, "base_batch_size": 128, "lr_schedule": "constant", "dataset": "fashion-mnist"}


def recommended(found):
    (row,) = (row for row in found["recommendations"] if row["choice"] == "recommended")
    return row


def asked_for(script):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", script, re.MULTILINE))


def timed(ranks, step_seconds=1.0, batch_size=128, settings=None, **changes):
    """One rank on each node. What a step takes beyond one second is communication."""
    changes = {"sync": "mpi", "nodes": ranks, "workload": {"gradient_bytes": 10**6}} | changes
    run = planted(ranks, batch_size, settings=settings, data={"train_samples": 60_000}, **changes)
    return with_phases(run, compute=1.0, communication=step_seconds - 1)


def trained(ranks, accuracy, rule="linear"):
    run = timed(ranks, 1 + 0.01 * (ranks > 1), settings=RECIPE | {"lr_scaling": rule, "epochs": 2})
    ends = np.array([1, 2]) * (60_000 // run.global_batch_size)
    return dataclasses.replace(run, epochs=Epochs(np.array([accuracy - 0.03, accuracy]), ends, np.zeros(2)))


@pytest.mark.parametrize("rule", ["linear", "sqrt", "none"])
def test_a_short_training_keeps_the_global_batch_size_that_was_seen_to_learn(advise, rule):
    found = advise([trained(1, 0.865, rule), trained(2, 0.86, rule), link()], "--epochs=2")
    best = recommended(found)
    assert (best["ranks"] > 2, best["global_batch_size"]) == (True, 256)
    assert best["learning_rate"] == pytest.approx({"linear": 0.04, "sqrt": 0.02 * 2**0.5, "none": 0.02}[rule])
    assert f"--batch-size={256 // best['ranks']} " in best["script"]
    assert max(row["global_batch_size"] for row in found["recommendations"]) == 256
    assert "jobs with global batch size 512, 1024, 2048 were left out" in found["words"]


def test_one_run_on_two_ranks_is_offered_its_global_batch_size_on_more(advise):
    runs = [trained(2, 0.86), link()]
    found = advise(runs, "--epochs=2")
    offered = [(row["ranks"], row["batch_size"], row["learning_rate"]) for row in found["same_global_batch"]]
    assert offered == [(2, 128, 0.04), (4, 64, 0.04), (8, 32, 0.04), (16, 16, 0.04)]
    assert {row["global_batch_size"] for row in found["recommendations"]} == {256}
    chosen = advise(runs, "--epochs=2", "--global-batch-size=512", "--deadline=1h")
    assert {row["global_batch_size"] for row in chosen["options"]} == {512}
    assert recommended(chosen)["learning_rate"] == pytest.approx(0.08)


@pytest.mark.parametrize(("rule", "largest"), [("sqrt", 2048), ("linear", 256)])
def test_a_long_training_may_have_a_larger_batch_unless_its_rule_is_linear(advise, rule, largest):
    found = advise([trained(1, 0.865, rule), trained(2, 0.86, rule), link()], "--epochs=200")
    assert max(row["global_batch_size"] for row in found["options"] if not row["obstacle"]) == largest


@pytest.mark.parametrize(("epochs", "largest"), [(2, 128), (5, 256), (20, 512), (200, 2048)])
def test_the_longer_a_training_the_further_its_batch_may_grow_untested(advise, epochs, largest):
    runs = [timed(n, settings=RECIPE | {"lr_scaling": "sqrt"}) for n in (1, 2, 4, 8, 16)]
    assert recommended(advise(runs, f"--epochs={epochs}"))["global_batch_size"] == largest


@pytest.mark.parametrize(
    ("dataset", "base", "warmup", "work", "largest"),
    [("fashion-mnist", 128, 1, ["--epochs=200"], 256), ("synthetic", 256, 5, IMAGENET, 8192)],
)
def test_the_linear_rule_needs_a_long_warm_up_even_where_its_speed_was_measured(
    advise, dataset, base, warmup, work, largest
):
    recipe = RECIPE | {"lr_scaling": "linear", "lr_warmup_epochs": warmup, "base_batch_size": base}
    runs = [timed(2**n, settings=recipe | {"dataset": dataset}) for n in range(8)]
    found = advise(runs, *work)
    assert max(row["global_batch_size"] for row in found["options"] if not row["obstacle"]) == largest
    assert min(row["batch_size"] for row in found["options"]) >= 8
    assert f"--lr-warmup-epochs={warmup}.0 " in recommended(found)["script"]  # in epochs of the real data


def test_a_batch_size_that_learned_worse_is_not_chosen_although_most_did_worse_still(advise):
    runs = [trained(n, accuracy) for n, accuracy in {2: 0.86, 8: 0.36, 16: 0.15, 32: 0.11}.items()]
    found = advise(runs, "--epochs=200")
    assert {row["global_batch_size"] for row in found["recommendations"]} == {256}
    assert "learned worse at global batch size 1024" in found["words"]


@pytest.mark.parametrize(
    ("rows", "largest", "missing"),
    [
        ("1,100 2,198 4,390 8,OOM", 4, 8),
        ("1,100 2,198 4,390 6,crashed", 4, 8),
        ("1,100 2,198 3,failed 4,390", 8, 3),  # a larger size has run
        ("1,100 2,198 4,390 4,error 4,error", 2, 4),
        ("1,100 2,198 4,390 4,391 4,error", 8, None),
        ("1,100 2,198 4,390 8,", 8, None),  # it was not run
    ],
)
def test_no_size_that_failed_in_a_table_is_chosen_nor_a_larger_one(advise, rows, largest, missing):
    table = HEADER + "".join(f"net,{row.replace(',', ',1,64,')}\n" for row in rows.split())
    found = advise(table, *IMAGENET, "--predict-at=3,8" if missing == 3 else "--predict-at=8")
    assert recommended(found)["ranks"] == largest
    assert missing not in {row["ranks"] for row in found["options"] if not row["obstacle"]}


@pytest.mark.parametrize(("values", "largest"), [({}, 2), ({"sync": "horovod"}, 16), ({"comm": "sizes"}, 16)])
def test_a_failed_launch_of_a_sweep_stops_the_advice_for_its_own_training(tmp_path, values, largest):
    folder = save(tmp_path, timed(1), timed(2, 1.01), link())
    values = {"model": "fcn5", "ranks": 3} | values
    failure = Failure("ranks=3", values, 1, "error", "it exited with 1", "", "x.log", 3, 3, 128)
    write_failure(folder / "x.failed.json", failure)
    found = api.advise(folder, epochs=90, epoch_size=1281167)
    assert max(row["ranks"] for row in found.tables["options"]) == largest
    assert ("a launch on 3 ranks failed" in " ".join(found.findings)) == (largest == 2)


def test_a_run_that_was_saved_as_failed_counts_too(advise):
    runs = [timed(1), timed(2, 1.01), timed(4, status="failed", flags={"failed": "unequal steps"}), link()]
    assert max(row["ranks"] for row in advise(runs, *IMAGENET)["options"]) == 2


def test_ranks_that_never_exchanged_gradients_are_not_advised_as_one_training(advise):
    assert choices(advise([timed(n, sync="none") for n in (1, 2, 4)], *IMAGENET))["fastest"] == 1


def test_one_launch_on_several_ranks_has_no_efficiency(advise, tmp_path):
    runs = [timed(4, 3), link()]
    found = advise(runs, *IMAGENET, "--predict-at=32")
    assert {row["efficiency"] for key in ("predictions", "options") for row in found[key]} == {None}
    assert (recommended(found)["ranks"], "efficiency is" in found["words"]) == (4, False)
    assert "cannot tell how efficient any size is" in found["words"]
    assert "run the same training on 1 rank" in found["words"]
    api.advise(save(tmp_path / "runs", *runs), predict_at=32).export(tmp_path / "paper", ["md"])
    proposal = (tmp_path / "paper/proposal.md").read_text()
    assert "cannot tell how efficient any size is" in proposal
    assert not any(f"| {heading} |" in proposal for heading in ("speedup", "ideal", "efficiency"))


def repeated(*seconds_on_two_ranks):
    return [*(timed(1) for _ in range(3)), *(timed(2, each, nodes=1) for each in seconds_on_two_ranks)]


@pytest.mark.parametrize("seconds", [(1.05, 1.6, 3.0), (1.0, 1.1, 2.4)])  # 53% and 67%
def test_an_interval_that_spans_the_cutoff_gives_no_request_but_what_to_run(advise, tmp_path, seconds):
    found = advise(repeated(*seconds), f"--script={tmp_path}/job.sh")
    assert "recommended" not in choices(found)
    assert "cannot tell whether the efficiency on 2 ranks reaches 60%" in found["words"]
    assert "run the sweep again with --repeats 6" in found["words"]
    assert "cannot tell" in api.report(repeated(*seconds)).tables["summary"][-1]["answer"]
    assert "--ntasks=1 " in (tmp_path / "job.sh").read_text()


def test_steady_repeats_decide_unless_other_processes_took_the_cores(advise):
    runs = repeated(1.87, 1.88, 1.89)
    found = advise(runs)
    assert (recommended(found)["ranks"], "cannot tell" in found["words"]) == (1, False)
    words = advise([busy(run) for run in runs])["words"]
    assert ("cannot tell" in words, "again on idle nodes" in words) == (True, True)


def test_a_size_is_not_recommended_because_other_processes_slowed_its_baseline(advise):
    runs = repeated(1.1, 1.11, 1.12)
    assert recommended(advise(runs))["ranks"] >= 2
    words = advise([busy(run) if run.world_size == 1 else run for run in runs])["words"]
    assert ("cannot tell whether the efficiency on 2" in words, "again on idle nodes" in words) == (
        True,
        True,
    )


def test_the_largest_size_that_is_surely_efficient_is_chosen_below_one_that_is_in_doubt(advise):
    runs = [
        timed(n, each)
        for n, seconds in {1: [1] * 3, 2: [1] * 3, 4: [1.2, 1.6, 2]}.items()
        for each in seconds
    ]
    found = advise(runs, "--predict-at=4")
    assert recommended(found)["ranks"] == 2
    assert "cannot tell whether the efficiency on 4 ranks" in found["words"]


def busy(run):
    cpus = [str(rank) for rank in range(run.world_size)]
    return with_ranks(run, cpus=cpus, cpus_busy_seconds=run.seconds(), cpu_seconds=run.seconds() / 2)


def test_a_back_test_that_misses_by_half_stops_the_advice_and_is_in_the_proposal(advise, tmp_path):
    runs = [busy(timed(1)), busy(timed(2, 1.01 * 1.48)), link()]  # the link takes 0.01 s
    found = advise(runs, *IMAGENET, "--predict-at=16")
    assert (found["backtests"][0]["error"], found["backtests"][0]["covered"]) == (
        pytest.approx(0.48, 0.01),
        False,
    )
    assert max(row["ranks"] for row in found["options"]) == 2
    assert found["words"].count("48% too high") == 2  # in the recommendation, and in the prediction
    (row,) = found["predictions"]
    assert row["low"] < row["speedup"] / 1.48
    report = api.report(save(tmp_path / "runs", *runs))
    report.export(tmp_path / "paper", ["md"])
    proposal = (tmp_path / "paper/proposal.md").read_text()
    assert ("48% too high" in proposal, "in 2 of 2 launches" in proposal) == (True, True)
    assert "| predicted" not in proposal
    assert "48% too high" in report.tables["summary"][-1]["answer"]


def test_a_smaller_miss_outside_the_interval_widens_the_next_intervals(advise):
    found = advise([timed(1), timed(2, 1.01 * 1.2), link()], "--predict-at=4")
    (row,) = found["predictions"]
    assert row["low"] < row["speedup"] / 1.2 < row["speedup"] * 1.2 < row["high"]
    assert "The intervals were widened" in found["words"]


def test_a_table_whose_back_test_misses_by_half_is_not_carried_on(advise):
    found = advise(HEADER + "net,4,1,64,400\nnet,8,2,64,800\nnet,16,4,64,1600\nnet,32,8,64,2120\n", *IMAGENET)
    assert max(row["ranks"] for row in found["options"]) == 32


@pytest.fixture
def site(tmp_path):
    def written(text):
        (tmp_path / "site.toml").write_text(text)
        return f"--site={tmp_path}/site.toml"

    return written


@pytest.mark.parametrize("limit", ["--deadline=48h", "--budget=2000", "--cutoff=0.6"])
def test_every_chosen_job_is_within_the_time_limit_of_the_site(advise, site, limit):
    table = HEADER + "net,4,1,64,400\nnet,8,2,64,780\nnet,16,4,64,1500\n"  # 16 GPUs take 21 hours
    found = advise(table, *IMAGENET, limit, site('gpus_per_node = 4\nmax_time = "12:00:00"'))
    assert recommended(found)["ranks"] >= 32
    for row in found["recommendations"]:
        options = asked_for(row["script"])
        assert row["seconds_high"] <= 60 * int(options["time"]) <= 12 * 3600
        assert options["gres"] == "gpu:4"


def test_a_time_among_the_options_of_the_site_does_not_cut_the_job_short(advise, site):
    table = HEADER + "net,4,1,64,400\nnet,8,2,64,780\nnet,16,4,64,1500\n"
    job = recommended(advise(table, *IMAGENET, site('slurm_options = ["--time=01:00:00"]')))
    assert job["seconds_high"] <= 60 * int(asked_for(job["script"])["time"])


@pytest.mark.parametrize(
    ("header", "cells"),
    [("Top-1", ["76.1", "76.0", "75.8", "31.2"]), ("Notes", ["", "", "", "diverged (NaN)"])],
)
def test_a_size_at_which_a_table_says_that_training_collapsed_is_not_advised(advise, header, cells):
    rows = ["net,4,1,64,400", "net,8,2,64,780", "net,16,4,64,1500", "net,32,8,64,2900"]
    lines = [f"{row},{cell}" for row, cell in zip([HEADER.strip(), *rows], [header, *cells], strict=True)]
    assert recommended(advise("\n".join(lines), *IMAGENET))["ranks"] == 16


def test_a_report_follows_the_site_too(shell):
    (shell.folder / "site.toml").write_text("max_nodes = 2")
    save(shell.folder / "runs", *(timed(n) for n in (1, 2, 4)))
    found = json.loads(shell.mpibench("report runs --json", env={"MPIBENCH_SITE": "site.toml"}).ok().out)
    assert recommended(found)["nodes"] == 2


def test_no_job_is_advised_if_the_site_accepts_none(advise, site):
    found = advise(HEADER + "net,4,1,64,400\n", *IMAGENET, site('max_time = "1:00:00"'))
    assert (found["recommendations"], "allows a job only 60 min" in found["words"]) == ([], True)


@pytest.mark.parametrize(
    "table",
    [
        HEADER + "net,2,1,64,200\nnet,4,1,64,400\nnet,8,1,64,790\nnet,16,2,64,1550\n",
        "model,GPUs,batch_size,img/s\nnet,4,64,400\nnet,8,64,790\nnet,16,64,1550\n",
    ],
)
def test_no_job_has_more_gpus_per_node_or_more_nodes_than_the_site(advise, site, table):
    found = advise(table, *IMAGENET, site("gpus_per_node = 4\nmax_nodes = 8"))
    for row in found["recommendations"]:
        assert int(asked_for(row["script"]).get("gres", "gpu:1")[4:]) <= 4
        assert row["ranks"] <= 32
    assert recommended(found)


def on_a_node_of_eight_gpus(ranks, step_seconds, **changes):
    topology = {"node": json.dumps({"source": "n1", "gpus": 8, "devices": [], "device_links": []})}
    return planted(
        ranks, step_seconds=step_seconds, settings={"device": "cuda"}, topology=topology, **changes
    )


@pytest.mark.parametrize(
    ("scheduler", "held"), [({"exclusive": True}, 8), ({"exclusive": False}, 0), ({}, 0)]
)
def test_what_the_script_asks_for_is_what_is_charged(advise, scheduler, held):
    runs = [on_a_node_of_eight_gpus(n, 1 + n / 100, scheduler=scheduler) for n in (1, 2, 4, 8)]
    found = advise(runs, *IMAGENET)
    assert choices(found)["cheapest"] == (held or 1)
    for row in found["recommendations"]:
        assert ("exclusive" in asked_for(row["script"])) == bool(held)
        assert row["charged_hours"] == pytest.approx((held or row["ranks"]) * row["seconds"] / 3600)


def test_a_node_that_is_charged_whole_is_used_even_below_the_cutoff(advise):
    runs = [on_a_node_of_eight_gpus(n, s, scheduler={"exclusive": True}) for n, s in {1: 1, 8: 2}.items()]
    assert recommended(advise(runs, *IMAGENET))["ranks"] == 8  # four times as fast, and so as cheap


def test_a_job_on_a_shared_node_asks_for_the_memory_of_its_gpus(advise):
    run = dataclasses.replace(on_a_node_of_eight_gpus(2, 1), hardware={"memory_bytes": 800 * 2**30})
    assert asked_for(recommended(advise([run], *IMAGENET))["script"])["mem"] == f"{170 * 1024}M"  # 85% of 2/8
