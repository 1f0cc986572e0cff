"""Predict the sizes that were not measured, and say what to request, with a script to submit."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mpibench.advice.question import Question, WhatIf, bandwidth
from mpibench.arguments import Parser, duration, positive, ratio, sizes, whole
from mpibench.commands.report import add_study_flags, check_suffix
from mpibench.errors import BadInput


def main(argv: Sequence[str]) -> int:
    given = _parser().parse(argv)
    check_suffix("--html", given.html, ".html", ".htm")
    if given.epochs and given.target:
        raise BadInput("give --epochs, or a --target that decides them, but not both.")
    if given.script and os.path.lexists(given.script):
        raise BadInput(f"{given.script} exists, and is not overwritten. Give --script another name.")
    what_if = WhatIf(given.bandwidth, given.node_bandwidth, given.device_speed)
    if what_if and given.script:
        raise BadInput("hardware that exists only in a what-if gets no --script. Leave one of them out.")
    question = Question(
        *(given.predict_at or (), given.ranks_per_node, what_if, given.epochs, given.epoch_size),
        *(given.deadline, given.budget, given.site),
    )

    from mpibench.forking import PROCESSES
    from mpibench.report.content import Context
    from mpibench.report.files import write_file
    from mpibench.report.output import Outputs, sections_of, show, warn_of_reading
    from mpibench.results.collection import collect

    collection = collect(given.paths, PROCESSES)
    warn_of_reading(collection)
    context = Context(cutoff=given.cutoff, target=given.target, question=question)
    sections = sections_of(collection, context, only=("advice", "run-length", "flagged"))
    show(sections, collection, context, Outputs(given.json, given.html))
    if given.script:
        scripts = sections[0].listings
        if len(scripts) != 1:
            why = "Give the results of one training, or see --json" if scripts else "The findings say why"
            raise BadInput(f"--script writes one recommendation, and there are {len(scripts)}. {why}.")
        write_file(given.script, scripts[0][1])
        print(f"Wrote {given.script}", file=sys.stderr if given.json else sys.stdout)
    return 0


def _parser() -> Parser:
    parser = Parser("mpibench advise", __doc__)
    add_study_flags(parser)
    add = parser.add_argument
    add("--predict-at", type=sizes, metavar="N,N", help="ranks or threads (default: three doublings)")
    add("--ranks-per-node", type=whole, metavar="N", help="default: as measured, or as many as fit")

    add = parser.add_argument_group("the job").add_argument
    add("--epochs", type=whole, metavar="N", help="its length (default: to the target, or as measured)")
    add("--epoch-size", type=whole, metavar="N", help="samples in an epoch (default: the data set's)")
    add("--deadline", type=duration, metavar="TIME", help="the longest it may take, such as 12h")
    add("--budget", type=positive, metavar="HOURS", help="the most GPU-hours, or core-hours, it may cost")
    add(
        "--site",
        default=os.environ.get("MPIBENCH_SITE"),
        metavar="FILE",
        help="a site profile, for the script",
    )
    add("--script", type=Path, metavar="FILE", help="write the recommended batch script")

    add = parser.add_argument_group("what if").add_argument
    add("--bandwidth", type=bandwidth, metavar="X", help="between nodes: 2x, 100Gbit or 12.5GB/s")
    add("--node-bandwidth", type=bandwidth, metavar="X", help="the same inside a node")
    add(
        "--device-speed",
        type=ratio,
        default=1,
        metavar="X",
        help="a ratio of peak FLOPS: 2 or 16.4/8.1",
    )
    return parser
