"""Seeded series of 60 nights with 3% noise."""

import numpy as np
import pytest

from mpibench.runs.changes import changes_in

NIGHTS = np.arange(60)


def series(seed, level=1):
    return (level * np.random.default_rng(seed).normal(1, 0.03, 60)).tolist()


def test_a_lasting_loss_of_a_tenth_is_found_within_three_nights():
    found = 0
    for seed in range(200):
        since = 15 + seed % 40
        seen = series(seed, np.where(since > NIGHTS, 1, 0.9))[: since + 3]
        found += any(each.change < 0 and abs(each.since - since) <= 3 for each in changes_in(seen))
    assert found >= 180


def test_even_series_raise_few_alarms():
    assert sum(bool(changes_in(series(seed))) for seed in range(200)) <= 10


def test_a_loss_that_was_repaired_is_one_change():
    (found,) = changes_in(series(0, np.where((NIGHTS >= 20) & (NIGHTS < 30), 0.7, 1)))
    assert found == ("step", 20, pytest.approx(-0.3, abs=0.02), 30)


def test_one_bad_night_is_no_lasting_change():
    (found,) = changes_in(series(0, np.where(NIGHTS == 20, 0.4, 1)))
    assert (found.kind, found.since, found.recovered) == ("outlier", 20, 21)


@pytest.mark.parametrize("before", [5, 30])
def test_a_link_that_gets_worse_every_night_is_one_drift_from_its_first_night(before):
    speeds = np.random.default_rng(0).normal(1, 0.01, before + 5) * [
        *[1] * before,
        0.85,
        0.75,
        0.65,
        0.55,
        0.45,
    ]
    assert changes_in(speeds.tolist()) == [("drift", before, pytest.approx(-0.55, abs=0.02), None)]


def test_a_loss_without_a_level_is_one_change():
    (found,) = changes_in(series(0, np.array([*[1] * 20, 0.6, 0.2, 0.5, 0.1, *[1] * 36])))
    assert (found.kind, found.since, found.recovered) == ("step", 20, 24)


def test_a_slow_loss_is_called_a_drift():
    found = [changes_in(series(seed, 1 - 0.2 * np.maximum(0, NIGHTS - 15) / 44)) for seed in range(20)]
    drifts = [each[0] for each in found if [change.kind for change in each] == ["drift"]]
    assert len(drifts) >= 16
    assert np.median([each.change for each in drifts]) == pytest.approx(-0.2, abs=0.03)


@pytest.mark.parametrize("speeds", [[], [1, 0.5], [0] * 9, [7] * 9, [1] * 30 + [0.97] * 30])
def test_too_few_nights_and_too_small_a_change_say_nothing(speeds):
    assert changes_in(speeds) == []


def test_noise_that_only_slows_down_raises_few_alarms_on_many_nodes():
    speeds = np.minimum(1, np.random.default_rng(0).normal(1, 0.03, (64, 365)))
    assert sum(bool(changes_in(each.tolist(), 64)) for each in speeds) <= 0.05 * 64
