"""Compare two sets of results point by point, and exit with 1 if the new ones are really slower.

For use after a change of driver, library or machine. Launch each point several times on both sides.
"""

from collections.abc import Sequence
from dataclasses import replace

from mpibench.base.formatting import count
from mpibench.base.user_files import user_path
from mpibench.commands.report import add_clock_option, add_column_option, add_gate_options
from mpibench.config.arguments import Parser, fraction
from mpibench.errors import MpibenchError


def main(argv: Sequence[str]) -> int:
    parser = Parser("mpibench compare", __doc__)
    parser.option("old", "OLD", "a result, a timing table, a profiler trace or a folder", user_path)
    parser.option("new", "NEW", None, user_path)
    parser.option(
        "--threshold", "X", "a larger slowdown than this fails (default: 0.05)", fraction, default=0.05
    )
    add_gate_options(
        parser, "also exit with 1 if a launch is missing or failed, or such a slowdown is possible"
    )
    parser.json_switch()
    add_clock_option(parser)
    add_column_option(parser)
    arguments = parser.parse(argv)

    from mpibench.base.forking import PROCESSES
    from mpibench.report.compare.regression import comparison
    from mpibench.report.output import Outputs, print_skipped, show
    from mpibench.results.collection import collect_each
    from mpibench.runs.context import Context
    from mpibench.runs.latest import since_the_last_change

    sides = collect_each([[arguments.old], [arguments.new]], arguments.column, PROCESSES)
    old, new = map(since_the_last_change, sides)
    both = replace(new, skipped=[*old.skipped, *new.skipped])
    print_skipped(both)
    section = comparison(old, new, arguments.time, arguments.threshold, arguments.strict)
    show(
        [section],
        both,
        Context(arguments.time),
        Outputs(arguments.json, junit=arguments.junit, command="compare"),
    )
    worse = [row["point"] for row in section.tables[0].rows if row["regression"]]
    if worse:
        raise MpibenchError(
            f"{count(len(worse), 'point')} got slower by more than {arguments.threshold:.1%}, or failed: "
            f"{'; '.join(worse[:3])}{'; ...' * (len(worse) > 3)}."
        )
    if doubts := [row for row in section.tables[-1].rows if not row["passed"]]:
        raise MpibenchError(
            f"--strict: the comparison is inconclusive for {count(len(doubts), 'point')}, such as "
            f"{doubts[0]['check']}: {doubts[0]['problem'].partition(': ')[2]}"
        )
    return 0
