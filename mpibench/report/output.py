"""Runs the studies and shows them in the ways that were asked for."""

import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mpibench.errors import BadInput
from mpibench.forking import PROCESSES
from mpibench.report import exports, text
from mpibench.report.content import Context, Section
from mpibench.report.files import write_file
from mpibench.report.studies import run_studies
from mpibench.results.collection import Collection


@dataclass(frozen=True)
class Outputs:
    as_json: bool = False
    html: Path | None = None
    csv: Path | None = None
    export: Path | None = None
    formats: Sequence[str] = ()


def sections_of(collection: Collection, context: Context, only: Sequence[str] = ()) -> list[Section]:
    context = dataclasses.replace(context, failures=collection.failures, comms=collection.comms)
    return run_studies(collection.runs, context, only)


def warn_of_reading(collection: Collection) -> None:
    for line in [*(f"skipped: {reason}" for reason in collection.skipped), *collection.notes]:
        print(f"mpibench: {text.harmless(line)}", file=sys.stderr)


def show(sections: Sequence[Section], collection: Collection, context: Context, outputs: Outputs) -> None:
    written = []
    if outputs.csv:
        _refuse_to_lose(outputs.csv)
        write_file(outputs.csv, exports.as_csv(exports.tidy_rows(collection.runs, context.clock)))
        written.append(str(outputs.csv))
    if outputs.html:
        from mpibench.report.page import render_page

        write_file(outputs.html, render_page(sections, collection.skipped, PROCESSES))
        written.append(str(outputs.html))
    if outputs.export:
        files = exports.export(sections, outputs.export, outputs.formats, PROCESSES)
        written.append(f"{files} files in {outputs.export}")
    if outputs.as_json:
        findings = [{"study": each.title, "finding": words} for each in sections for words in each.findings]
        skipped = [{"reason": reason} for reason in collection.skipped]
        text.print_json(text.tables_by_key(sections) | {"findings": findings, "skipped": skipped})
    else:
        text.print_sections(sections, with_listings=context.question is not None)
        for each in written:
            print(f"Wrote {each}")


def show_report(collection: Collection, context: Context, outputs: Outputs) -> None:
    warn_of_reading(collection)
    show(sections_of(collection, context), collection, context, outputs)


def _refuse_to_lose(path: Path) -> None:
    """`--csv *.csv` would put a user's first table there. One that we wrote can be written again."""
    if path.is_file():
        with path.open("rb") as file:
            if not file.readline(4096).rstrip().endswith(b",file,launch"):
                raise BadInput(f"{path} exists, and --csv did not write it. Give another name.")
