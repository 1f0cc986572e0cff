import numpy as np
import pytest

from mpibench.results.arrays import GradientNorms
from mpibench.results.noise_scale import NoiseScale, critical_batch_size, estimate
from tests.support.known_noise import GRADIENTS, TRUTH


def probed(seed, probes, parts, size=16):
    means = GRADIENTS[np.random.default_rng(seed).integers(len(GRADIENTS), size=(probes, parts, size))].mean(
        2
    )
    small, big = np.square(means).sum(2).mean(1), np.square(means.mean(1)).sum(1)
    return GradientNorms.from_rows([(n, size, size * parts, small[n], big[n], 0) for n in range(probes)])


def exact(scales, batch=100):
    return GradientNorms.from_rows(
        [(n, batch / 2, batch, 1 + 2 * s / batch, 1 + s / batch, 0) for n, s in enumerate(scales)]
    )


@pytest.mark.parametrize(("probes", "parts"), [(100, 2), (30, 8)])
def test_the_interval_covers_the_truth_nine_times_in_ten(probes, parts):
    found = [estimate(probed(seed, probes, parts)) for seed in range(400)]
    assert 0.85 <= np.mean([each.low <= TRUTH <= each.high for each in found]) <= 0.95
    assert np.median([each.value for each in found]) == pytest.approx(TRUTH, rel=0.03)


def test_few_or_tiny_batches_never_give_a_negative_or_a_confident_number():
    assert "not enough data" in estimate(probed(0, 19, 8))
    assert "not enough data" in estimate(GradientNorms.from_rows([]))
    found = [estimate(probed(seed, 20, 2, size=1)) for seed in range(200)]
    numbers = [each for each in found if isinstance(each, NoiseScale)]
    assert len(numbers) < 30
    assert all(0 < each.low < each.value < each.high and each.high > 3 * each.low for each in numbers)


def test_overflowed_probes_are_left_out_and_equal_parts_are_explained():
    assert estimate(exact([50] * 30 + [np.inf, np.nan])).value == pytest.approx(50)
    assert "different samples" in estimate(exact([0] * 30))


def test_the_critical_batch_size_weighs_each_stretch_by_its_progress():
    # The steps make 1/2 and 1/10 of the progress of one without noise.
    assert critical_batch_size(exact([100] * 100 + [900] * 100)) == pytest.approx((100 / 2 + 900 / 10) / 0.6)
