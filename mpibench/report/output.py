"""Runs the studies and shows them in the ways that were asked for."""

import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mpibench.base.bundled import bundled_files, load_module
from mpibench.base.forking import PROCESSES
from mpibench.base.formatting import count
from mpibench.base.own_files import free_path, was_written, write_files
from mpibench.base.whole_files import set_aside
from mpibench.errors import BadInput, MpibenchError
from mpibench.render import exports, terminal
from mpibench.render.content import Row, Section, check_table
from mpibench.render.junit import as_junit
from mpibench.render.summary import Summary, check_rows, finding_rows
from mpibench.report.launch_table import launch_rows
from mpibench.report.trace import trace_of
from mpibench.results.collection import Collection
from mpibench.runs.context import Context
from mpibench.runs.equivalence import unify_equivalent
from mpibench.runs.latest import since_the_last_change

_load_study = cache(load_module)


@dataclass(frozen=True)
class Outputs:
    as_json: bool = False
    html: Path | None = None
    csv: Path | None = None
    export: Path | None = None
    formats: Sequence[str] = ()
    trace: Path | None = None
    summary: bool = False  # in the terminal, it comes first
    details: bool = True
    listings: bool = False  # in the terminal
    only_proposal: bool = False  # of the export
    strict: bool = False
    junit: Path | None = None
    command: str = "report"


def sections_of(collection: Collection, context: Context, only: Sequence[str] = ()) -> list[Section]:
    """Runs the studies in analysis/. Each has `ORDER` and `study(context)`, which may return None."""
    context = dataclasses.replace(
        context.with_runs(unify_equivalent(collection.runs)),
        failures=collection.failures,
        comms=collection.comms,
        predictions=collection.predictions,
        traces=collection.traces,
        nccl_logs=collection.nccl_logs,
    )
    files = [path for name, path in bundled_files("analysis").items() if name in only or not only]
    modules = sorted(map(_load_study, files), key=lambda module: module.ORDER)
    return [section for module in modules if (section := module.study(context))]


def print_skipped(collection: Collection) -> None:
    for reason in collection.skipped:
        print(f"mpibench: skipped: {terminal.sanitize(reason)}", file=sys.stderr)


def show(sections: Sequence[Section], collection: Collection, context: Context, outputs: Outputs) -> None:
    written = _write(sections, collection, context, outputs)
    summary = Summary.of(sections)
    if outputs.as_json:
        skipped = [{"reason": reason} for reason in collection.skipped]
        terminal.print_json(
            terminal.tables_by_key(sections)
            | (summary.rows() if outputs.summary else {})
            | {"findings": finding_rows(sections), "skipped": skipped}
        )
    else:
        if outputs.summary and summary.answers:
            terminal.print_summary(summary)
        if outputs.details or not summary.answers:
            terminal.print_sections(sections, with_listings=outputs.listings or context.question is not None)
        else:
            print("`mpibench report --details` shows all tables and findings.")
        for each in written:
            print(f"Wrote {each}")
    if outputs.strict and (failed := [row for row in _checks(sections, collection) if not row["passed"]]):
        raise MpibenchError(
            f"--strict: {count(len(failed), 'check')} failed. {failed[0]['check']}: {failed[0]['problem']}"
        )


def _checks(sections: Sequence[Section], collection: Collection) -> list[Row]:
    unread = (
        {"reading the results": " ".join(collection.unread_launches[:3])}
        if collection.unread_launches
        else {}
    )
    return [*check_rows(sections), *check_table(unread).rows]


def show_report(collection: Collection, context: Context, outputs: Outputs) -> None:
    latest = since_the_last_change(collection)
    print_skipped(latest)
    # The CSV still has a row for every launch.
    show(
        sections_of(latest, context),
        dataclasses.replace(collection, skipped=latest.skipped),
        context,
        outputs,
    )


def _write(
    sections: Sequence[Section], collection: Collection, context: Context, outputs: Outputs
) -> list[str]:
    """Writes all files or none, and returns what to say of them."""
    files: dict[Path, str | bytes] = {}
    exported: dict[Path, str | bytes] = {}
    written = []
    if outputs.csv:
        files[outputs.csv] = exports.as_csv(launch_rows(unify_equivalent(collection.runs), context.clock))
        written.append(str(outputs.csv))
    if outputs.html:
        from mpibench.render.page import render_page

        files[outputs.html] = render_page(sections, collection.skipped, PROCESSES, outputs.command)
        written.append(str(outputs.html))
    if outputs.export:
        exported = exports.export_of(
            sections, outputs.export, outputs.formats, PROCESSES, outputs.only_proposal
        )
        written.append(f"{count(len(exported), 'file')} in {outputs.export}")
        if outputs.only_proposal and not any(path.stem == "proposal" for path in exported):
            written[-1] += ", but no proposal"
    if outputs.junit:
        files[outputs.junit] = as_junit(f"mpibench {outputs.command}", _checks(sections, collection))
        written.append(str(outputs.junit))
    if outputs.trace:
        files[outputs.trace], shown = trace_of(collection.runs)
        written.append(f"{outputs.trace}, which shows {shown}")
    if outputs.csv and outputs.csv.resolve() in {path.resolve() for path in exported}:
        raise BadInput(f"--export also writes {outputs.csv}. Give --csv another name.")
    write_files(files | exported)
    return written


def page_in(folder: Path, name: str) -> Path:
    """Returns where a sweep puts its page. A page that the user has edited or put there keeps its name.

    A page from a release that kept no checksums may have been edited too, so it is set aside.
    """
    page = folder / name
    if page.is_file() and not was_written(page):
        with page.open("rb") as file:
            if b"<title>mpibench report</title>" in file.read(1024):
                set_aside(page)
    return free_path(page)
