"""The change in speed of links, from one set of `comm` results to another."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mpibench.base.formatting import size
from mpibench.render.content import Row
from mpibench.report.config_key import variables_of_run
from mpibench.report.differences import differences, in_words
from mpibench.report.link_points import LinkPoint, link_name, link_points
from mpibench.report.slowdown import judged
from mpibench.results.collection import Collection
from mpibench.results.comm import SLOW, CommRun


def link_rows(old: Collection, new: Collection, threshold: float) -> list[Row]:
    """Each collective at the largest size that both sides have."""
    sides = []
    for collection in (old, new):
        points = defaultdict(list)
        for point in link_points(collection.comms):
            run = point.first
            points[link_name(run), run.world_size, run.nodes, run.sync, run.device].append(point)
        sides.append(points)
    rows: list[Row] = []
    for key in sorted(sides[0].keys() & sides[1].keys()):
        for before, after in _same_links(sides[0][key], sides[1][key]):
            for collective in before.first.collectives:
                first, second = before.seconds(collective), after.seconds(collective)
                if largest := max(first.keys() & second.keys(), default=0):
                    repeats = {"old_repeats": len(first[largest]), "new_repeats": len(second[largest])}
                    name = f"{collective} of {size(largest)}, {after.label}"
                    change = judged(first[largest], second[largest], threshold)
                    differed = in_words(differences(before.runs, after.runs))
                    rows.append({"point": name, "clock": "steady", "differed": differed, **repeats, **change})
    return rows


def _same_links(old: Sequence[LinkPoint], new: Sequence[LinkPoint]) -> list[tuple[LinkPoint, LinkPoint]]:
    """Of several, those with the same variables belong together. Among the rest, the order decides."""
    pairs, old, new = [], list(old), list(new)
    for before in old[:]:
        if same := [each for each in new if variables_of_run(each.first) == variables_of_run(before.first)]:
            pairs.append((before, same[0]))
            old, new = (
                [each for each in old if each is not before],
                [each for each in new if each is not same[0]],
            )
    return [*pairs, *zip(old, new, strict=False)] if len(old) == len(new) else pairs


def pair_rows(old: Collection, new: Collection, threshold: float) -> list[Row]:
    """The median pair of each link, and single pairs only where they fail or have become slow.

    Among hundreds of pairs, some would pass the usual test by chance.
    """
    sides: dict[tuple[str, ...], tuple[list[CommRun], list[CommRun]]] = defaultdict(lambda: ([], []))
    for side, collection in enumerate((old, new)):
        for run in collection.comms:
            for link in set(run.pairs.link.tolist()) if run.pairs else ():
                sides[link, run.sync, run.device][side].append(run)
    rows: list[Row] = []
    for (link, sync, _), (before, after) in sorted(sides.items()):
        if not (before and after):
            continue
        times = [[_seconds_per_byte(run, link) for run in runs] for runs in (before, after)]
        shared = {"clock": "steady", "old_repeats": len(before), "new_repeats": len(after)}
        shared |= {"differed": in_words(differences(before, after))}
        medians = [[statistics.median(each.values()) for each in side] for side in times]
        rows.append(
            {
                "point": f"the median {link} pair, through {sync}",
                **shared,
                **_judged_pair(medians[0], medians[1], threshold),
            }
        )
        for name in dict.fromkeys(name for each in times[1] for name in each):
            was = [each[name] for each in times[0] if name in each] or medians[0]
            now = [each[name] for each in times[1] if name in each]
            if SLOW * min(now) > max(*was, *(min(each.values()) for each in times[1])):
                rows.append({"point": f"the pair {name}", **shared, **_judged_pair(was, now, threshold)})
    return rows


def _seconds_per_byte(run: CommRun, link: str) -> dict[str, float]:
    """By the names of each pair's ends. It is infinite for a pair that failed."""
    pairs = run.pairs
    assert pairs is not None
    return {
        " and ".join(sorted(map(run.end_name, (pairs.first[n], pairs.second[n])))): (
            float(pairs.seconds[n] / pairs.bytes[n]) if pairs.outcome[n] == "ok" else math.inf
        )
        for n in np.flatnonzero(pairs.link == link)
    }


def _judged_pair(old: Sequence[float], new: Sequence[float], threshold: float) -> Row:
    old, new = ([each for each in side if each < math.inf] for side in (old, new))
    if not (old and new):
        return {"change": None, "verdict": "no detectable change" if new else "failed", "regression": not new}
    return judged(old, new, threshold)
