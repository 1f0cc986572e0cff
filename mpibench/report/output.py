"""Runs the studies and shows them in the ways that were asked for."""

import sys
from pathlib import Path

from mpibench.report import text
from mpibench.report.content import Context
from mpibench.report.files import write_file
from mpibench.report.studies import run_studies
from mpibench.results.collection import Collection
from mpibench.results.run import Clock


def show_report(collection: Collection, clock: Clock, html: Path | None, as_json: bool) -> None:
    for reason in collection.skipped:
        print(f"mpibench: skipped: {reason}", file=sys.stderr)
    sections = run_studies(collection.runs, Context(clock, collection.failures))
    if html:
        from mpibench.report.page import render_page

        write_file(html, render_page(sections, collection.skipped))
    if as_json:
        text.print_json(
            text.tables_by_key(sections) | {"skipped": [{"reason": r} for r in collection.skipped]}
        )
    else:
        text.print_sections(sections)
        if html:
            print(f"Wrote {html}")
