"""Results and their studies in Python, for notebooks. docs/reference/python.md describes it."""

import dataclasses
import html
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal

from mpibench.base.own_files import write_file, write_files
from mpibench.base.user_files import user_path
from mpibench.errors import BadInput
from mpibench.render import exports
from mpibench.render.content import EXPORT_FORMATS, Section
from mpibench.render.summary import Summary, finding_rows
from mpibench.render.terminal import plain, tables_by_key
from mpibench.report.launch_table import launch_rows, step_columns
from mpibench.report.output import sections_of
from mpibench.results.collection import Collection, collect_each, launch_id
from mpibench.results.run import Run
from mpibench.runs.context import Context
from mpibench.runs.contrast import parse_baseline
from mpibench.runs.equivalence import unify_equivalent
from mpibench.runs.latest import since_the_last_change

__all__ = [
    "Report",
    "Run",
    "advise",
    "compare",
    "history",
    "launches",
    "load_runs",
    "plan",
    "report",
    "steps",
]

Source = str | os.PathLike[str]


class Report:
    """What the functions of this module return. A notebook shows it as the page."""

    def __init__(self, sections: Sequence[Section], skipped: Sequence[str]) -> None:
        self._sections = sections
        self.skipped: list[str] = list(skipped)
        self.findings: list[str] = [row["finding"] for row in finding_rows(sections)]
        self.tables: dict[str, list[dict[str, Any]]] = plain(
            tables_by_key(sections) | Summary.of(sections).rows()
        )

    @property
    def passed(self) -> bool:
        """Returns whether all its checks passed."""
        return all(row["passed"] for row in self.tables.get("checks", ()))

    def figures(self) -> list[tuple[str, Any]]:
        """Each caption with its matplotlib Figure."""
        from mpibench.render.drawing import styled

        drawn = []
        for figure in (figure for section in self._sections for figure in section.figures):
            with styled(figure.draw) as canvas:
                drawn.append((figure.caption, canvas))
        return drawn

    def html(self) -> str:
        from mpibench.render.page import render_page

        return render_page(self._sections, self.skipped)

    def save_html(self, path: Source) -> None:
        write_file(user_path(path), self.html())

    def export(self, folder: Source, formats: Iterable[str] = EXPORT_FORMATS) -> None:
        kinds = {formats} if isinstance(formats, str) else set(formats)
        write_files(exports.export_of(self._sections, user_path(folder), kinds))

    def _repr_html_(self) -> str:
        # In a frame, or the page's style would be the notebook's too.
        style = "width: 100%; height: 80vh; border: 0"
        return f'<iframe srcdoc="{html.escape(self.html())}" style="{style}"></iframe>'


def load_runs(*paths: Source | Iterable[Source], column: str | Sequence[str] = ()) -> list[Run]:
    """Reads result files, timing tables and folders. An unreadable file in a folder gives a warning."""
    collection = _collected(paths, column, every_round=True)
    for reason in collection.skipped:
        warnings.warn(f"skipped: {reason}", stacklevel=2)
    return list(collection.runs)


def report(
    *sources: Source | Run | Iterable[Source | Run],
    time: Literal["steady", "process"] = "steady",
    baseline: str | None = None,
    cutoff: float = 0.6,
    target: float | None = None,
    column: str | Sequence[str] = (),
) -> Report:
    """The studies of `mpibench report`, over paths and runs. The keywords are its options."""
    numbers = isinstance(cutoff, Real) and isinstance(target, Real | None)
    if time not in ("steady", "process") or not (numbers and 0 < cutoff <= 1):
        raise BadInput(
            'time must be "steady" or "process", cutoff a fraction such as 0.6, and target a number.'
        )
    collection = since_the_last_change(_collected(sources, column))
    context = Context(time, baseline=parse_baseline(baseline), cutoff=cutoff, target=target)
    return Report(sections_of(collection, context), collection.skipped)


def advise(
    *sources: Source | Run | Iterable[Source | Run],
    predict_at: int | Iterable[int] = (),
    ranks_per_node: int | None = None,
    epochs: int | None = None,
    epoch_size: int | None = None,
    target: float | None = None,
    cutoff: float = 0.6,
    deadline: str | None = None,
    budget: float | None = None,
    site: Source | None = None,
    bandwidth: str | None = None,
    node_bandwidth: str | None = None,
    device_speed: float | None = None,
    column: str | Sequence[str] = (),
    global_batch_size: int | None = None,
    ranks: int | None = None,
    tokens: float | str | None = None,
) -> Report:
    """The predictions and recommendations of `mpibench advise`. The keywords are its options."""
    from mpibench.commands.advise import STUDIES, read_question

    sizes = ",".join(map(str, predict_at)) if isinstance(predict_at, Iterable) else predict_at
    options: dict[str, object] = {
        "predict-at": sizes or None,
        "ranks-per-node": ranks_per_node,
        "epochs": epochs,
        "site": site,
    }
    options |= {"epoch-size": epoch_size, "target": target, "cutoff": cutoff, "deadline": deadline}
    options |= {"budget": budget, "bandwidth": bandwidth, "node-bandwidth": node_bandwidth}
    options |= {"device-speed": device_speed, "global-batch-size": global_batch_size}
    options |= {"ranks": ranks, "tokens": tokens}
    given, question = read_question([".", *(f"--{k}={v}" for k, v in options.items() if v is not None)])
    collection = since_the_last_change(_collected(sources, column))
    context = Context(cutoff=given.cutoff, target=given.target, question=question)
    return Report(sections_of(collection, context, STUDIES), collection.skipped)


def plan(model: str, *sources: Source | Run | Iterable[Source | Run], nodes: int, **options: Any) -> Report:
    """The layouts of `mpibench plan`. The keywords are its options."""
    from mpibench.commands.plan import read_options, section_for

    words = [f"--nodes={nodes}"]
    for name, value in options.items():
        if name in ("html", "export", "formats", "json"):
            raise BadInput(f"plan() has no keyword {name}. Use the methods of the report that it returns.")
        if value is not None:
            text = ",".join(f"{key}={n}" for key, n in value.items()) if isinstance(value, Mapping) else value
            words.append(f"--{name.replace('_', '-')}={text}")
    collection = _collected(sources, ())
    return Report([section_for(read_options([model, *words]), collection)], collection.skipped)


def compare(
    old: Source | Run | Iterable[Source | Run],
    new: Source | Run | Iterable[Source | Run],
    *,
    threshold: float = 0.05,
    strict: bool = False,
    time: Literal["steady", "process"] = "steady",
    column: str | Sequence[str] = (),
) -> Report:
    """The changes of `mpibench compare`. `Report.passed` takes the place of its exit code."""
    from mpibench.report.compare.regression import comparison

    if time not in ("steady", "process") or not (isinstance(threshold, Real) and 0 <= threshold <= 1):
        raise BadInput('time must be "steady" or "process", and threshold a fraction such as 0.05.')
    before, after = (since_the_last_change(_collected([side], column)) for side in (old, new))
    return Report([comparison(before, after, time, threshold, strict)], [*before.skipped, *after.skipped])


def history(*paths: Source) -> Report:
    """The series and the changes of `mpibench history`."""
    from mpibench.report.history.reading import read_record
    from mpibench.report.history.section import history_sections

    record = read_record([user_path(path) for path in paths])
    return Report(history_sections(record), record.skipped)


def launches(*sources: Source | Run | Iterable[Source | Run]) -> list[dict[str, Any]]:
    """A row for each launch, with the columns of `mpibench report --csv`."""
    runs = unify_equivalent(_collected(sources, (), every_round=True).runs)
    return list(plain(launch_rows(runs, "steady")))


def steps(*sources: Source | Run | Iterable[Source | Run]) -> dict[str, Any]:
    """The columns of a long table, with a row for each rank and step. `pandas.DataFrame` takes it."""
    return step_columns(_collected(sources, (), every_round=True).runs)


def _collected(sources: Iterable[Any], column: str | Sequence[str], every_round: bool = False) -> Collection:
    groups = (
        source if isinstance(source, Iterable) and not isinstance(source, str) else [source]
        for source in sources
    )
    items = [item for source in groups for item in source]
    if strange := [item for item in items if not isinstance(item, str | os.PathLike | Run)]:
        raise BadInput(f"expected paths or runs, and not a {type(strange[0]).__name__}.")
    paths = [user_path(item) for item in items if not isinstance(item, Run)]
    found = (
        collect_each([paths], [column] if isinstance(column, str) else column, every_round=every_round)[0]
        if paths
        else Collection([])
    )
    runs = {launch_id(run): run for run in (*found.runs, *items) if isinstance(run, Run)}
    return dataclasses.replace(found, runs=list(runs.values()))
