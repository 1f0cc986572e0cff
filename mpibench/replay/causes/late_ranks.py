"""Causes that make some ranks wait for others."""

from collections.abc import Iterator

import numpy as np

from mpibench.base.formatting import count
from mpibench.replay.causes.subject import Cause, Subject
from mpibench.replay.steps import WhatIf, Work
from mpibench.runs import noise
from mpibench.runs.calls import last_starters
from mpibench.runs.extra_work import garbage_seconds, input_sizes, larger_input_seconds

_WORDS = {
    "data": "waiting for data",
    "update": "the update",
    "host": "waiting for its host",
    "other": "code outside the passes",
    "own_code": "code between the passes",
    "unseen": "the time before its trace begins",
}
_CHECKS = {
    "data": "Check its loader's cores and its way to the data.",
    "compute": "Check its device's clock, temperature and other users, or leave its node out.",
    "host": "Check its host: which cores the rank has, and what only this rank runs, such as logging.",
    "unseen": "Trace several steps, to see whether only the profiler's start made it late.",
}
_OWN_CODE_CHECK = "Look for work that only this rank does, such as logging, and move it out of the step."


def causes(subject: Subject) -> Iterator[Cause]:
    mended: dict[str, np.ndarray] = {}
    if (found := _garbage(subject)) is not None:
        mended = subject.without(found)
        yield _garbage_collection(subject, found)
    if subject.run and (extra := larger_input_seconds(subject.run)) is not None:
        extra = extra[:, subject.run_steps]
        yield _uneven_batches(subject, extra)
        mended["compute"] = np.maximum(0, mended.get("compute", subject.replay.work["compute"]) - extra)
    if subject.late:
        yield _late_rank(subject, mended)
    if len(subject.stages) < len(subject.ranks):
        yield _jitter(subject, mended)


def _late_rank(subject: Subject, mended: Work) -> Cause:
    """What larger inputs and garbage collection explain is mended first, and so does not count."""
    named, last_in = subject.late, ""
    if subject.trace:
        named, last_in = _most_often_last(subject)
    rank, work = named[0], subject.replay.work
    excess = {kind: (own - subject.typical(own))[rank].mean() for kind, own in work.items()}
    if subject.steps > 1:
        del excess["unseen"]
    kind, busy = max(excess, key=excess.__getitem__), subject.busy.mean(axis=1)
    sentences = [
        f"{subject.rank_name(rank)} needs {subject.per_step(busy[rank])} for its own part of a step, and a "
        f"typical rank needs {subject.per_step(subject.typical(busy)[rank])}."
    ]
    change = "Trace all its kernels, to see why."
    if not subject.trace or subject.trace.has_work:
        sentences.append(f"Most of the difference is in {_WORDS.get(kind, kind)}.")
        change = _CHECKS.get(kind, _OWN_CODE_CHECK)
    sentences.append(last_in)
    if subject.run and (shared := noise.shared_cores(subject.run).get(rank)):
        sentences.append(f"Also, {shared}.")
    if len(subject.late) > 1:
        sentences.append(
            f"The saving also needs {count(len(subject.late) - 1, 'other late rank')} to be on time."
        )
    saving = subject.saving(WhatIf(mended, subject.late)) - (subject.saving(WhatIf(mended)) if mended else 0)
    return Cause(
        "late_rank", saving, " ".join(filter(None, sentences)), change, subject.ranks[named].tolist()
    )


def _most_often_last(subject: Subject) -> tuple[list[int], str]:
    """Returns the late ranks that others really wait for, and a sentence about the first of them."""
    (graph,) = subject.replay.graphs
    calls, collectives = graph.calls, graph.collectives
    is_shared = collectives.logged_ranks > 1
    last = np.bincount(calls.rank[last_starters(calls, collectives)[is_shared]], minlength=len(subject.ranks))
    most = last[subject.late].max()
    if not most:
        return subject.late, ""
    named = [rank for rank in subject.late if last[rank] > most / 2]
    own = calls.collective[(calls.rank == named[0]) & is_shared[calls.collective]]
    among = "" if collectives.is_whole[own].all() else " of the traced ranks"
    return named, f"It is the last{among} to start {last[named[0]]:,} of {count(len(own), 'collective')}."


def _garbage(subject: Subject) -> Work | None:
    """Its place in a step is not stored. It is taken first from the phases that were longer than usual."""
    if not subject.run or (seconds := garbage_seconds(subject.run)) is None:
        return None
    work, left = subject.replay.work, seconds[:, subject.run_steps]
    taken = dict.fromkeys(work, 0 * left)
    unusual = {kind: np.maximum(0, own - own.min(axis=1, keepdims=True)) for kind, own in work.items()}
    for pool in (unusual, {kind: own - unusual[kind] for kind, own in work.items()}):
        whole = np.maximum(sum(pool.values()), 1e-12)
        share = np.minimum(1, left / whole)
        taken = {kind: own + share * pool[kind] for kind, own in taken.items()}
        left = left - share * whole
    return taken


def _garbage_collection(subject: Subject, taken: Work) -> Cause:
    seconds = np.sum(list(taken.values()), axis=0)
    longest = seconds.max(axis=0)
    long = longest[longest >= longest.max() / 4]
    evidence = (
        f"Python's garbage collector stops a rank for about {subject.per_step(long.mean())} in "
        f"{len(long):,} of {count(len(longest), 'step')}."
    )
    change = (
        "Call gc.freeze() after the set-up. If you collect by hand, do so rarely, and in the same step on "
        "all ranks."
    )
    return Cause("garbage_collection", subject.saving(WhatIf(subject.without(taken))), evidence, change)


def _uneven_batches(subject: Subject, extra: np.ndarray) -> Cause:
    assert subject.run
    every = input_sizes(subject.run)
    assert every is not None
    stage = max(subject.stages, key=lambda ranks: extra[ranks].max(axis=0).mean())
    sizes = every[np.ix_(stage, subject.run_steps)]  # type: ignore[arg-type]
    unit = "tokens" if every is subject.run.steps.rank_tokens else "input elements"
    evidence = (
        f"In an average step, the rank with the most {unit} has {sizes.max(axis=0).mean():,.0f}, and the "
        f"one with the fewest has {sizes.min(axis=0).mean():,.0f}. The others wait for the first."
    )
    change = f"Give all ranks about as many {unit} in each step: group the samples by length, or pack them."
    always = extra.mean(axis=1) > extra.max(axis=0).mean() / 2
    saving = subject.saving(WhatIf(subject.without({"compute": extra})))
    return Cause("uneven_batches", saving, evidence, change, np.flatnonzero(always).tolist())


def _jitter(subject: Subject, mended: Work) -> Cause:
    """It is what the ranks still lose by being uneven when the other causes here are mended."""
    replay = subject.replay
    work = {kind: mended.get(kind, own).copy() for kind, own in replay.work.items()}
    if subject.late:
        for ranks in subject.stages:
            is_late = np.isin(ranks, subject.late)
            for own in work.values():
                own[ranks[is_late]] = own[ranks[~is_late]].mean(axis=0)
    before = replay.seconds_if(WhatIf(mended, subject.late))
    after = replay.seconds_if(WhatIf(work, range(len(subject.ranks))))
    evidence = (
        "Different ranks are late at different moments, and the others lose "
        f"{subject.per_step(before - after)} of a step by waiting for them."
    )
    change = (
        "Bind each rank to cores of its own, on nodes that no other job uses, and look for work that varies."
    )
    return Cause("jitter", (before - after) / replay.seconds, evidence, change)
