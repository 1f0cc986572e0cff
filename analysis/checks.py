"""What passed and what failed, for --strict, --junit and the top of the page."""

from collections.abc import Iterator

from mpibench.base.formatting import count, listed
from mpibench.base.grouping import group_by
from mpibench.render.content import Answer, Section, check_table
from mpibench.report.comm_tables import comm_section, setting_of
from mpibench.results.acceptance import judge, unfinished_checks
from mpibench.results.device_speeds import device_problems, speeds_of
from mpibench.results.run import Run
from mpibench.runs.context import Context
from mpibench.runs.noise import slow_ranks

ORDER = 85
_MOST_PROBLEMS = 3  # in the words of one check


def study(context: Context) -> Section:
    named = group_by(
        [*_of_links(context), *_of_trainings(context), *_of_failures(context)], lambda each: each[0]
    )
    problems = {
        name: " ".join(list(dict.fromkeys(words for _, own in alike for words in own))[:_MOST_PROBLEMS])
        for name, alike in named.items()
    }
    tables, answers, findings = [check_table(problems)], [], []
    if devices := [run for run in context.comms if speeds_of(run) is not None]:
        worst = max(devices, key=lambda run: (len(device_problems(run)), run.world_size))
        section, is_slow = comm_section(worst), bool(device_problems(worst))
        tables, findings = [*tables, *section.tables[:1]], section.sentences
        text = " ".join(["No."] * is_slow + findings[:2])
        answers.append(Answer(2 if is_slow else 41, "Are the devices sound?", text, is_failure=is_slow))
    return Section("Checks", findings, tables, answers=answers, subject=context.subject)


def _of_links(context: Context) -> Iterator[tuple[str, list[str]]]:
    for run in context.comms:
        if speeds_of(run) is not None:
            yield (
                f"devices: {count(run.world_size, 'rank')} on {count(run.nodes, 'node')}",
                device_problems(run),
            )
        if run.pairs or run.collectives:
            name = f"{'pairs' if run.pairs else listed(*run.collectives)}: {setting_of(run)}"
            yield name, [*judge(run).problems, *unfinished_checks([run], ())]


def _of_trainings(context: Context) -> Iterator[tuple[str, list[str]]]:
    """A straggler fails its point only if it is one in most launches, as noise can slow any rank once."""
    for run in context.runs:
        if not run.valid and not run.reported:
            reasons = (
                "; ".join(run.flags[name] for name in run.invalidating_flags) or f"its status is {run.status}"
            )
            yield _name(run), [f"{run.name} does not count: {reasons}."]
    for point in context.points("steady"):
        slow = [(run, each.rank) for run in point.runs if run.measured_steps for each in slow_ranks(run)]
        places = group_by(slow, lambda each: (str(each[0].ranks.host[each[1]]), each[1]))
        yield (
            _name(point.first),
            [
                f"Rank {rank} on {host} is a straggler in {len(own)} of {count(len(point.runs), 'launch')}."
                for (host, rank), own in places.items()
                if len(own) > len(point.runs) / 2
            ],
        )


def _of_failures(context: Context) -> Iterator[tuple[str, list[str]]]:
    """That a training does not fit is a finding, unless nothing does."""
    for failure in context.failures:
        if not (failure.does_not_fit and context.runs):
            yield failure.point, [f"It left no result: {failure.reason.rstrip('.')}."]


def _name(run: Run) -> str:
    return f"{run.model}: {count(run.world_size, 'rank')} on {count(run.nodes, 'node')}"
