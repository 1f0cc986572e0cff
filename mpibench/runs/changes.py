"""Finds the lasting changes and the slow drift in a series of speeds.

PELT (Killick, Fearnhead and Eckley, 2012) proposes the changes. Each must then pass a t-test that allows for
all the places and all the series in which it was looked for.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from mpibench.base.grouping import group_by

LEAST_CHANGE = 0.05
# Bonferroni's bound for all places and series together. It is so loose that about 1% of even series raise an
# alarm.
_FALSE_ALARMS = 0.16
_LEAST_NOISE, _LEAST_OUTLIER = 0.005, 0.25
_OF_ROUGH_NOISE = 0.9  # the least that a test assumes, as the segments leave the wildest values out
_PROPOSED_FROM = 3  # standard deviations
_LASTING, _SHORTEST_DRIFT = 3, 10  # observations


class Change(NamedTuple):
    kind: Literal["step", "drift", "outlier"]  # an outlier is one observation
    since: int  # the first observation that shows it
    change: float  # in the speed: -0.1 is a loss of 10%
    recovered: int | None  # the first observation at the old level again


def changes_in(speeds: Sequence[float], series: int = 1) -> list[Change]:
    """`series` is the number of series that are searched together."""
    if len(speeds) <= _LASTING or not max(speeds) > 0:
        return []
    values = np.log(np.maximum(speeds, 0.01 * max(speeds)))  # what has failed has no speed
    noise = _noise(values)
    segments = _proposed(values, noise)
    lasting = _significant(
        values, [each for each in segments if len(each) >= _LASTING], noise, _FALSE_ALARMS / series
    )
    if not lasting:
        return []
    found = _drift(values, lasting) or _steps(values, lasting)
    brief = [place for each in segments if len(each) < _LASTING for place in each]
    outliers = _outliers(values, brief, lasting, noise)
    for in_a_row in group_by(outliers, lambda each: each.recovered).values():
        found += _unsettled(values, in_a_row[-1], lasting) or in_a_row
    return sorted(found, key=lambda each: each.since)


def _outliers(values: np.ndarray, places: list[int], lasting: list[list[int]], noise: float) -> list[Change]:
    found = []
    for place in places:
        around = _level_before(place, lasting)
        back = next((each[0] for each in lasting if each[0] > place and each[0] > around[-1]), None)
        back = next((n for n in around if n > place), back)
        lower = float(np.median(values[around])) - values[place]
        if lower > max(5 * noise, -math.log1p(-_LEAST_OUTLIER)):
            found.append(Change("outlier", place, math.expm1(-lower), back))
    return found


def _level_before(place: int, lasting: list[list[int]]) -> list[int]:
    return next((each for each in reversed(lasting) if each[0] < place), lasting[0])


def _unsettled(values: np.ndarray, last: Change, lasting: list[list[int]]) -> list[Change]:
    """Returns the loss that ends with this outlier, if it lasted. It has no level that PELT could propose."""
    before = [place for place in _level_before(last.since, lasting) if place < last.since]
    if not before:
        return []
    level, since = float(np.median(values[before])), last.since
    while since > before[0] and math.expm1(values[since - 1] - level) <= -LEAST_CHANGE:
        since -= 1
    losses = values[since : last.since + 1] - level
    if len(losses) < _LASTING:
        return []
    if (np.diff(losses) < 0).all():
        return [Change("drift", since, math.expm1(losses[-1]), last.recovered)]
    return [Change("step", since, math.expm1(np.median(losses)), last.recovered)]


def _noise(values: np.ndarray) -> float:
    """Takes the differences of neighbours, which a change hardly touches. Real noise is often one-sided."""
    share = 0.85
    usual = np.quantile(np.abs(np.diff(values)), share, method="lower")
    return max(_LEAST_NOISE, float(usual / special.ndtri((1 + share) / 2) / math.sqrt(2)))


def _proposed(values: np.ndarray, noise: float) -> list[list[int]]:
    from ruptures import KernelCPD

    centred = (values - values.mean()) / noise
    ends = KernelCPD("linear", min_size=1).fit_predict(centred, pen=_PROPOSED_FROM**2)
    return [list(range(begin, end)) for begin, end in zip([0, *ends], ends, strict=False)]


def _significant(
    values: np.ndarray, segments: list[list[int]], least_noise: float, level: float
) -> list[list[int]]:
    """Joins the two neighbours that differ least, until all differ surely."""
    while len(segments) > 1:
        counts = np.array([len(each) for each in segments])
        freedom = counts.sum() - len(segments)
        noise = max(_OF_ROUGH_NOISE * least_noise, math.sqrt(_squared_error(values, segments) / freedom))
        steps = np.abs(np.diff([values[each].mean() for each in segments]))
        scores = steps / noise / np.sqrt(1 / counts[1:] + 1 / counts[:-1])
        weakest = int(scores.argmin())
        if 2 * special.stdtr(freedom, -scores[weakest]) < level / len(values):
            break
        segments[weakest : weakest + 2] = [segments[weakest] + segments[weakest + 1]]
    return segments


def _squared_error(values: np.ndarray, segments: Sequence[Sequence[int]]) -> float:
    return float(sum(len(each) * values[list(each)].var() for each in segments))


def _drift(values: np.ndarray, segments: Sequence[Sequence[int]]) -> list[Change]:
    """Returns a drift if a level that turns into a slope fits at least as well as the steps, by the BIC."""
    places = np.concatenate(segments)
    if len(segments) < 2 or len(places) <= _SHORTEST_DRIFT:
        return []
    own, knees = values[places] - values[places].mean(), places[:-_SHORTEST_DRIFT]
    ramps = np.maximum(0, places - knees[:, None])
    centred = ramps - ramps.mean(axis=1, keepdims=True)
    slopes = centred @ own / (centred**2).sum(axis=1)
    errors = ((own - slopes[:, None] * centred) ** 2).sum(axis=1)
    best, more_parameters = int(errors.argmin()), 2 * (len(segments) - 2)
    change = math.expm1(slopes[best] * ramps[best, -1])
    if errors[best] > _squared_error(values, segments) * len(places) ** (more_parameters / len(places)):
        return []
    return [Change("drift", int(knees[best]) + 1, change, None)] * (abs(change) >= LEAST_CHANGE)


def _steps(values: np.ndarray, segments: Sequence[Sequence[int]]) -> list[Change]:
    """Small steps add up. The return to an earlier level ends the changes since then, and is none itself."""
    found: list[Change] = []
    levels, unrecovered = [float(values[list(segments[0])].mean())], list[int]()
    for segment in segments[1:]:
        level = float(values[list(segment)].mean())
        nearest = int(np.argmin(np.abs(np.subtract(levels, level))))
        if abs(math.expm1(level - levels[nearest])) >= LEAST_CHANGE:
            unrecovered.append(len(found))
            found.append(Change("step", segment[0], math.expm1(level - levels[-1]), None))
            levels.append(level)
            continue
        for number in unrecovered[nearest:]:
            found[number] = found[number]._replace(recovered=segment[0])
        del unrecovered[nearest:], levels[nearest + 1 :]
    return found
