import dataclasses

import numpy as np
import pytest

from mpibench import api
from mpibench.config.question import Question
from mpibench.prediction.batch_size.critical import fit_critical_batch
from mpibench.prediction.batch_size.noise_bound import noise_bound
from mpibench.results.arrays import GradientNorms
from tests.support.runs import learned, planted, with_ranks

RECIPE = {
    "lr": 0.1,
    "base_batch_size": 100,
    "lr_scaling": "linear",
    "lr_schedule": "constant",
    "device": "cuda",
}


def curve():
    """Efficiencies of 100, 80, 62.5 and 40%, on GPUs of 200 W. An epoch is 3,600 steps of one rank."""
    runs = [
        planted(
            n, step_seconds=s, settings=RECIPE | {"epoch_size": 360_000}, tuning={"HOROVOD_CYCLE_TIME": "5"}
        )
        for n, s in {1: 1, 2: 1.25, 4: 1.6, 8: 2.5}.items()
    ]
    return [
        with_ranks(run, gpu_uuid=list("abcdefgh")[: run.world_size], gpu_energy_joules=200 * run.seconds())
        for run in runs
    ]


def choices(found):
    return {row["choice"]: row["ranks"] for row in found["recommendations"]}


def test_fastest_cheapest_and_recommended_come_with_time_cost_rate_and_energy(advise):
    found = advise(curve(), "--epochs=10")
    assert choices(found) == {"recommended": 4, "fastest": 8, "cheapest": 1}
    row = found["recommendations"][0]
    # 9,000 steps of 1.6 s; start-up is 7 s and two warm-up steps that took 99 steps longer each.
    seconds = 14_400 + 7 + 198 * 1.6 - 0.1 + 10 * 0.1
    assert (row["seconds"], row["device_hours"]) == pytest.approx((seconds, 4 * seconds / 3600))
    assert (row["learning_rate"], row["joules"]) == pytest.approx((0.4, 4 * 200 * 14_400))
    minutes = int(row["script"].partition("#SBATCH --time=")[2].split()[0])
    assert row["seconds"] < row["seconds_high"] < 60 * minutes < 1.2 * row["seconds_high"]
    for words in ("--gres=gpu:4", "export HOROVOD_CYCLE_TIME=5", "--batch-size=100", "--epochs=10"):
        assert words in row["script"]


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--cutoff=0.7", 2),
        ("--deadline=8h", 2),
        ("--deadline=4h", 8),
        ("--budget=15", 2),
        ("--deadline=1h", None),
    ],
)
def test_a_cutoff_a_deadline_or_a_budget_decides(advise, flags, ranks):
    found = advise(curve(), "--epochs=10", flags)
    assert choices(found).get("recommended") == ranks
    assert (
        ranks
        or "nothing meets the deadline of 60 min. The fastest choice, on 8 GPUs, may take" in found["words"]
    )


def test_the_critical_batch_size_is_recovered_and_its_interval_holds_it():
    random, batches = np.random.default_rng(0), (32, 64, 128, 256, 512, 1024, 2048)
    fits = [
        fit_critical_batch({b: 200 * (1 + 300 / b) * random.lognormal(0, 0.1, 3) for b in batches})
        for _ in range(300)
    ]
    assert np.median([fit.critical for fit in fits]) == pytest.approx(300, rel=0.03)
    assert 0.88 <= np.mean([fit.low <= 300 <= fit.high for fit in fits]) <= 0.98
    assert fit_critical_batch({b: [1e5 / b * s for s in (0.9, 1.1)] for b in (8, 16, 32)}).high is None


def sweep_of_batches():
    """Accuracy passes 0.8 after 100 × (1 + 50 / batch) steps."""
    return [
        learned(
            batch,
            "linear",
            seed,
            np.minimum(0.99, 0.8 * np.arange(1, 41) * 1000 / (100 * (batch + 50)) * jitter),
        )
        for batch in (10, 20, 50, 100, 200)
        for seed, jitter in enumerate((0.98, 1.02))
    ]


def test_simulated_runs_give_the_critical_batch_and_the_time_to_the_target(advise):
    found = advise(sweep_of_batches(), "--target=0.8", "--epoch-size=1000")
    (fit,) = found["critical_batch"]
    assert fit["low"] < 50 < fit["high"]
    assert (fit["critical_batch_size"], fit["fewest_steps"]) == pytest.approx((50, 100), rel=0.02)
    best = found["recommendations"][0]  # every step takes a second, so the largest batch wins, in 125 steps
    # 25, and a seed's 4% more.
    assert (best["batch_size"], best["learning_rate"], best["epochs"]) == (
        200,
        pytest.approx(2),
        27,
    )
    assert best["seconds"] == pytest.approx(125 + 7 + 198 - 20 + 25 * 0.5, rel=0.02)


def test_with_fixed_epochs_a_sweep_still_rules_out_a_batch_that_does_not_learn(advise):
    runs = [*sweep_of_batches(), learned(400, "linear", 0, [0.1] * 40)]
    recipe = {"lr_schedule": "constant", "lr_warmup_epochs": 2, "epoch_size": 1000}
    runs = [dataclasses.replace(run, settings=run.settings | recipe) for run in runs]
    best = advise(runs, "--epochs=10", "--epoch-size=4000")["recommendations"][0]
    assert best["batch_size"] == 200
    assert "--lr-warmup-epochs=0.5" in best["script"]


def test_a_target_that_was_never_reached_gets_no_number(advise):
    found = advise([learned(batch, "none", 0, [0.5, 0.6]) for batch in (10, 20, 40)], "--target=0.9")
    assert (found["recommendations"], found["critical_batch"][0]["critical_batch_size"]) == ([], None)
    assert "no batch size reached accuracy 90.0%" in found["words"]


def test_independent_trainings_go_where_most_finish(advise):
    def jobs(n, seconds, device):
        return planted(n, step_seconds=seconds, settings={"jobs": n, "device": device, "hardware": device})

    (row,) = advise([jobs(1, 0.25, "cuda"), jobs(1, 1, "cpu"), jobs(8, 1.25, "cpu")])["independent_jobs"]
    assert (row["device"], row["jobs"]) == ("cpu", 8)


def test_advice_leads_a_report_that_has_a_choice_to_make():
    found = api.report(curve())
    assert "request 4 ranks" in found.findings[0]
    assert "time against cost" in found.figures()[0][0]
    assert "recommendations" not in api.report(curve()[:1]).tables


def test_a_sweep_too_small_to_fit_never_recommends_what_did_not_learn(advise):
    curves = {(10, "none"): [0.7, 0.8], (40, "none"): [0.5, 0.7], (40, "linear"): [0.7, 0.8]}
    curves |= {(160, "none"): [0.4, 0.6], (160, "linear"): [0.1, 0.1]}
    runs = [learned(batch, rule, 0, metric) for (batch, rule), metric in curves.items()]
    runs += [learned(20, "linear", 0, [0.79, 0.8])]
    options = [row for row in advise(runs, "--epoch-size", 1000)["options"] if row["ranks"] == 1]
    assert {row["batch_size"]: row["learning_rate"] for row in options} == pytest.approx(
        {10: 0.1, 20: 0.2, 40: 0.4}
    )


def with_noise(run, scale):
    batch = run.global_batch_size
    rows = [(n // 3, batch / 2, batch, 1 + 2 * scale / batch, 1 + scale / batch, 0) for n in range(30)]
    return dataclasses.replace(run, gradient_norms=GradientNorms.from_rows(rows))


def ideal_and_probed(scale, epoch_size):
    settings = RECIPE | {"epoch_size": epoch_size, "lr_scaling": "capped"}
    ideal = [planted(n, settings=settings) for n in (1, 2, 4, 8)]
    return ideal, with_noise(planted(settings=settings | {"dataset": "mnist"}), scale)


def advised(found):
    (row,) = (r for r in found["recommendations"] if r["choice"] == "recommended" and r["ranks"] > 1)
    return row["ranks"], row["epochs"]


def test_a_low_noise_scale_is_only_a_lower_bound_and_takes_no_ranks_away(advise):
    ideal, probed = ideal_and_probed(200, 360_000)
    found = advise([*ideal, probed], "--epochs=20")
    assert advised(found) == advised(advise(ideal, "--epochs=20"))
    assert advised(found)[0] >= 8
    options = {row["ranks"]: row for row in found["options"] if "synthetic" in row["training"]}
    assert [options[n]["sample_factor"] for n in (1, 2, 4, 8)] == pytest.approx([1, 4 / 3, 2, 10 / 3])
    assert "the critical batch size is at least 200" in found["words"]


def test_a_high_noise_scale_allows_a_short_training_the_batch_sizes_that_waste_little(advise):
    ideal, probed = ideal_and_probed(1500, 10_000)
    found = advise([*ideal, probed], "--epochs=2")
    allowed = [row["global_batch_size"] for row in found["options"] if not row["obstacle"]]
    assert max(allowed) == 400  # (400 + 1500) / (100 + 1500) is below 1.25, and 800 gives 1.44


def test_probes_after_the_end_of_the_work_do_not_raise_the_bound():
    rows = [
        (n, 50, 100, 1 + scale / 50, 1 + scale / 100, 0) for n, scale in enumerate([200] * 50 + [900] * 50)
    ]
    run = dataclasses.replace(planted(), gradient_norms=GradientNorms.from_rows(rows))
    short, long = (noise_bound([run], 100, None, Question(epochs=n, epoch_size=4900)) for n in (1, 20))
    assert short.critical == pytest.approx(200)
    assert 200 < long.critical < 900


def test_above_the_bound_the_time_to_a_target_cannot_be_told(advise):
    probed = with_noise(learned(100, "capped", 0, [0.5, 0.9], data={"train_samples": 1000}), 250)
    settings = {**probed.settings, "dataset": "synthetic", "epochs": None}
    timed = [dataclasses.replace(planted(n, settings=settings), model=probed.model) for n in (1, 2, 4)]
    found = advise([probed, *timed], "--target=0.9")
    obstacles = {row["global_batch_size"]: row["obstacle"] for row in found["options"]}
    assert obstacles[200] is None
    assert "cannot tell" in obstacles[400]


def test_a_target_that_the_probed_run_reached_is_timed_and_a_real_sweep_wins(advise):
    def run(batch):
        metric = np.arange(1, 101) * 0.5 / (2 + batch / 10)
        return learned(batch, "linear", 0, metric, data={"train_samples": 1000})

    probed = with_noise(run(10), 5000)
    found = advise([probed], "--target=0.75")
    assert found["options"][0]["seconds"] == pytest.approx(
        450 + 155 + 4.5 * 0.5
    )  # 4.5 epochs; start-up; evaluation
    assert "no run with --noise-scale reached it" in advise([probed], "--target=9999")["words"]
    swept = advise([probed, run(20), run(40), run(80)], "--target=0.75")
    assert swept["critical_batch"][0]["critical_batch_size"] == pytest.approx(20, rel=0.05)
    assert "noise scale" not in swept["words"]
