"""Search the settings that train one workload fastest on this machine, and confirm them against stock.

Describe one point as you would for a sweep: `mpibench tune --model resnet56 --ranks 8 --budget 20min`.
"""

from collections.abc import Sequence
from pathlib import Path

from mpibench.arguments import Parser, duration
from mpibench.sweep.flag_axes import add_axis_flags
from mpibench.sweep.site_flags import add_site_flags


def main(argv: Sequence[str]) -> int:
    parser = Parser("mpibench tune", __doc__, usage="%(prog)s --ranks N [OPTIONS]")
    add = parser.add_argument
    add("--budget", type=duration, default=600, metavar="TIME", help="for all launches (default: 10min)")
    add(
        "--output",
        type=Path,
        default=Path("tuning"),
        metavar="DIR",
        help="gets a new folder (default: tuning)",
    )
    add("--json", action="store_true", help="print one JSON object instead of tables")
    add_site_flags(parser)
    add_axis_flags(parser, lists=False)
    arguments = parser.parse(argv)

    from mpibench.tuning.session import tune

    return tune(arguments)
