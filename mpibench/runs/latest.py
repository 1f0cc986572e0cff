"""Keeps launches from before a lasting change out of a report, which would pool them with the later ones."""

from dataclasses import replace

from mpibench.base.formatting import count
from mpibench.base.grouping import group_by
from mpibench.config.identity import Identity
from mpibench.results.collection import Collection
from mpibench.results.comm import CommRun
from mpibench.results.run import Run
from mpibench.runs.history import Observation, checks_of, observations_of
from mpibench.runs.identity import identity_of, variables_of_run

_FEWEST_DAYS = 4  # launches of fewer days are repeats, and what differs among them is their noise


def since_the_last_change(collection: Collection) -> Collection:
    results: list[Run | CommRun] = [*collection.runs, *collection.comms]
    results = [each for each in results if each.path]
    if len({each.started[:10] for each in results}) < _FEWEST_DAYS:
        return collection
    checks = checks_of([each for result in results for each in _observations(result)])
    outdated, notes = set(), []
    for check in checks:
        if len(group_by(check.nights, lambda night: night[0].time.date())) < _FEWEST_DAYS:
            continue
        lasting = [found.change for found in check.changes(len(checks)) if found.change.kind != "outlier"]
        if first := max((each.recovered or each.since for each in lasting), default=0):
            earlier = {each.path for night in check.nights[:first] for each in night}
            outdated |= earlier
            notes.append(
                f"{count(len(earlier), 'launch')} of {check.name}, as its speed changed on "
                f"{check.nights[first][0].time:%Y-%m-%d}. `mpibench history` shows them all."
            )
    return replace(
        collection,
        runs=[run for run in collection.runs if run.path not in outdated],
        comms=[run for run in collection.comms if run.path not in outdated],
        skipped=[*collection.skipped, *notes],
    )


def _observations(result: Run | CommRun) -> list[Observation]:
    """What a report keeps apart anyway, such as two values of a variable, is no change here."""
    apart = identity_of(result) if isinstance(result, Run) else variables_of_run(result)
    return [each._replace(identity=Identity(each.identity, apart)) for each in observations_of(result)]
