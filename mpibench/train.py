"""Train one model data-parallel, and record every rank's timings to an HDF5 file.

Start it with `srun -n 8` or `mpirun -n 8`; with no launcher it is a world of one.
"""

import sys
from collections.abc import Sequence

from mpibench.arguments import Parser
from mpibench.errors import BadInput
from mpibench.flags import add_flags, settings_from_flags
from mpibench.rank.entry import refuse, run_rank


def main(argv: Sequence[str]) -> int:
    parser = Parser("python -m mpibench.train", __doc__, usage="%(prog)s [OPTIONS]")
    add_flags(parser)
    try:
        settings = settings_from_flags(vars(parser.parse(argv)))
    except BadInput as error:
        return refuse(error)
    return run_rank(settings, ["python", "-m", "mpibench.train", *argv], "mpibench.rank.program")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
