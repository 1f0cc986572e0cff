"""Report speedup and efficiency over result files, and the folders that hold them."""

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

    from mpibench.report.output import show_report
    from mpibench.results.collection import collect

    show_report(collect(arguments.paths), arguments.time, arguments.html, arguments.json)
    return 0
