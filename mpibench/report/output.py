"""Runs the studies and shows them in the ways that were asked for."""

import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mpibench.base.bundled import bundled_files, load_module
from mpibench.base.forking import PROCESSES
from mpibench.errors import BadInput
from mpibench.render import exports, terminal
from mpibench.render.content import Section
from mpibench.render.files import write_file
from mpibench.render.summary import Summary, finding_rows
from mpibench.report.context import Context
from mpibench.report.equivalence import unify_equivalent
from mpibench.report.launch_table import launch_rows
from mpibench.report.trace import write_trace
from mpibench.results.collection import Collection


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


def sections_of(collection: Collection, context: Context, only: Sequence[str] = ()) -> list[Section]:
    """Runs the studies in analysis/. Each has `ORDER` and `study(context)`, which may return None."""
    runs, failures, comms = unify_equivalent(collection.runs), collection.failures, collection.comms
    context = dataclasses.replace(
        context, runs=runs, failures=failures, comms=comms, predictions=collection.predictions
    )
    files = [path for name, path in bundled_files("analysis").items() if name in only or not only]
    modules = sorted(map(load_module, files), key=lambda module: module.ORDER)
    return [section for module in modules if (section := module.study(context))]


def print_skipped(collection: Collection) -> None:
    for reason in collection.skipped:
        print(f"mpibench: skipped: {terminal.sanitize(reason)}", file=sys.stderr)


def show(sections: Sequence[Section], collection: Collection, context: Context, outputs: Outputs) -> None:
    written = []
    if outputs.csv:
        _refuse_to_overwrite(outputs.csv)
        write_file(outputs.csv, exports.as_csv(launch_rows(unify_equivalent(collection.runs), context.clock)))
        written.append(str(outputs.csv))
    if outputs.html:
        from mpibench.render.page import render_page

        write_file(outputs.html, render_page(sections, collection.skipped, PROCESSES))
        written.append(str(outputs.html))
    if outputs.export:
        files = exports.export(sections, outputs.export, outputs.formats, PROCESSES)
        written.append(f"{files} files in {outputs.export}")
    if outputs.trace:
        written.append(f"{outputs.trace}, which shows {write_trace(outputs.trace, collection.runs)}")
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
            terminal.print_sections(sections, with_listings=context.question is not None)
        else:
            print("`mpibench report --details` shows all tables and findings.")
        for each in written:
            print(f"Wrote {each}")


def show_report(collection: Collection, context: Context, outputs: Outputs) -> None:
    print_skipped(collection)
    show(sections_of(collection, context), collection, context, outputs)


def _refuse_to_overwrite(path: Path) -> None:
    """`--csv *.csv` would put a user's first table there. One that we wrote can be written again."""
    if path.is_file():
        with path.open("rb") as file:
            if not file.readline(4096).rstrip().endswith(b",file,launch"):
                raise BadInput(f"{path} exists, and --csv did not write it. Give another name.")
