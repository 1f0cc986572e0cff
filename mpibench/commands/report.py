"""Report speedup and efficiency over result files, and the folders that hold them."""

import sys
from collections.abc import Sequence
from pathlib import Path

from mpibench.arguments import Parser
from mpibench.errors import BadInput


def main(argv: Sequence[str]) -> int:
    parser = Parser("mpibench report", __doc__)
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with plots")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of tables")
    parser.add_argument(
        "--time",
        choices=["steady", "process"],
        default="steady",
        help="the clock: measured steps only (the default), or the whole process with its start-up",
    )
    arguments = parser.parse(argv)
    if arguments.html and arguments.html.suffix.lower() not in (".html", ".htm"):
        # Also keeps `--html results/*.h5` from overwriting the first result.
        raise BadInput(f"--html takes the name of a .html file, not {arguments.html}.")

    from mpibench.report import text
    from mpibench.report.content import Options
    from mpibench.report.studies import run_studies
    from mpibench.results.collection import collect_runs

    runs, skipped = collect_runs(arguments.paths)
    for reason in skipped:
        print(f"mpibench: skipped: {reason}", file=sys.stderr)
    sections = run_studies(runs, Options(arguments.time))
    if arguments.html:
        from mpibench.report.page import render_page

        _write(arguments.html, render_page(sections, skipped))
    if arguments.json:
        text.print_json(text.tables_by_key(sections) | {"skipped": [{"reason": each} for each in skipped]})
    else:
        text.print_sections(sections)
        if arguments.html:
            print(f"Wrote {arguments.html}")
    return 0


def _write(path: Path, page: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}. Give --html another place.") from None
