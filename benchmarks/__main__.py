"""Prints the tables of docs/performance.md: python -m benchmarks [PART...] [--rounds N]

It needs two idle cores. The part `link` also needs root and Slurm, for two nodes with a limited link.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import collectives, overheads, training
from mpibench.rank.saving.provenance import processor_name

PARTS = training.PARTS | overheads.PARTS | {"comm": collectives.against_c}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
parser.add_argument("--rounds", type=int, default=5, metavar="N", help="launches of each (default: 5)")
arguments = parser.parse_args()
if (unknown := set(arguments.parts) - PARTS.keys()) or arguments.rounds < 2:
    parser.error(f"no part is called {unknown.pop()}" if unknown else "a spread needs two rounds or more")

print(f"{processor_name()}; medians of {arguments.rounds} interleaved rounds, with their range")
for name in arguments.parts or PARTS:
    print(f"\n{name}\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for line in PARTS[name](Path(scratch), arguments.rounds):
            print(line, flush=True)
