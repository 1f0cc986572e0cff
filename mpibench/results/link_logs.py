"""Reads the output of nccl-tests and of OSU's micro-benchmarks as measurements of a link."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mpibench.base.user_files import read_text
from mpibench.config.arguments import MOST_RANKS
from mpibench.errors import BadInput
from mpibench.results.arrays import Ranks
from mpibench.results.comm import CommRun, Sizes, bus_factor
from mpibench.results.groups import Exchange, StoredSettings

SUFFIXES = (".txt", ".log", ".out", ".err")  # that are looked at in a folder
LIMIT_BYTES, _LOOKED_AT_BYTES, _MOST_TESTS = 2**26, 2**22, 1000
_NAME_HINT = "Add a line such as `# Collective test starting: all_gather_perf` at its top."
LAYOUT_HINT = "Add a line such as `# ranks=64 nodes=8` at its top"

_SIGNATURE = re.compile(rb"# OSU |#[ \t]+(?:size|bytes)[ \t][^\n]{0,200}algbw[ \t]+busbw|# nThread \d")
_LAUNCHERS_LABEL = re.compile(r"\s*+(?:\d++: |\[[\d,]++\]\s?<stdout>:)?\s*+")
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_RANK = re.compile(r"#\s+Rank\s+(\d{1,7})\s.{0,60}? on\s+(\S+)\s+device\s+\d+\s+\[\S+\]\s*(.*)")
_LAYOUT = re.compile(r"#\s*ranks\s*[=:]\s*(\d{1,9})[\s,;]+nodes\s*[=:]\s*(\d{1,9})\s*", re.IGNORECASE)
_COLLECTIVES = {"allreduce": "allreduce", "allgather": "allgather", "reducescatter": "reduce_scatter"}
_COLLECTIVES |= {name: name for name in ("broadcast", "alltoall", "sendrecv", "gather", "scatter", "reduce")}
_NOT_IN_PLACE = ("alltoall", "sendrecv")  # nccl-tests times them in place too, but the values are then wrong
_REDUCTIONS = {"sum", "prod", "min", "max", "avg", "mulsum", "none"}
_LOG_LINE = re.compile(r"([^\s:]{1,200}):\d+:\d+ \[\d+\] (?:\S+:\d+ )?NCCL (?:INFO|WARN|TRACE|CALL)")


@dataclass
class _Test:
    """One table, with what was printed before and after it."""

    program: str = "nccl-tests"
    name: str = ""
    on_gpus: bool = True
    layout: tuple[int, int] | None = None  # ranks and nodes, from the user's own line
    devices: dict[int, tuple[str, str]] = field(default_factory=dict)  # each rank's host and GPU
    header: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    damaged: int = 0
    verdict: str = ""
    has_crashed: bool = False
    starts: int = 0  # more than one, if tests before it ended without a table


def is_link_log(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return bool(_SIGNATURE.search(file.read(_LOOKED_AT_BYTES).replace(b"\0", b"")))
    except OSError:
        return False


def read_link_log(path: Path) -> list[CommRun]:
    begun = _tests(read_text(path, LIMIT_BYTES).split("\n"))
    tests = [test for test in begun if test.rows]
    if len(tests) > _MOST_TESTS:
        raise BadInput(f"{path} has more tests than the limit of {_MOST_TESTS:,}.")
    found, refusals = [], []
    lost = any(test.starts > bool(test.rows) or test.has_crashed for test in begun)
    for number, test in enumerate(tests):
        try:
            found.append(_result(test, path, number))
        except BadInput as error:  # a script often runs all the programs into one file
            refusals.append(error)
            lost |= test.verdict == "failed"
    if not found:
        cause = "has no measured times under a table's heading. The test failed, or the heading is damaged"
        raise refusals[0] if refusals else BadInput(f"{path} {cause}.")
    if lost:
        flags = {
            **found[0].flags,
            "lost_test": "another test in this file failed, or ended without a measured time",
        }
        found[0] = replace(found[0], flags=flags)
    return found


def _without_log_lines(lines: Sequence[str]) -> Iterator[str]:
    """NCCL_DEBUG's lines may begin in the middle of a row, with the host's name right after a number."""
    lines = [_LAUNCHERS_LABEL.sub("", _COLOURS.sub("", line[:1000]), count=1).rstrip() for line in lines]
    logged = [_LOG_LINE.search(line) if " NCCL " in line else None for line in lines]
    hosts = {found[1] for found in logged if found and found.start() == 0}
    hosts |= {found[2] for found in map(_RANK.match, lines) if found}
    begun = ""
    for line, found in zip(lines, logged, strict=True):
        if not found:
            yield f"{begun} {line}".strip()
            begun = ""
        elif found.start() and re.match(r"\d+ +\d+ ", begun + line):
            glued = next((found[1][:n] for n in range(len(found[1])) if found[1][n:] in hosts), "")
            begun = f"{begun} {line[: found.start()]}{glued} ".lstrip()


def _tests(lines: Sequence[str]) -> list[_Test]:
    tests = [test := _Test()]
    for line in _without_log_lines(lines):
        words = line.lstrip("#").split()
        is_header = line[:1] == "#" and (words[:1] == ["Size"] or {"algbw", "busbw"} <= set(words))
        begins = re.match(r"# (OSU |nThread |nccl-tests |Collective test starting)", line)
        if (layout := _LAYOUT.fullmatch(line)) or begins or is_header:
            tests += [test := _Test(layout=test.layout)] if test.rows else []
        test.starts += line.startswith(("# OSU ", "# nThread "))
        test.has_crashed |= bool(re.search(r"Test (NCCL |CUDA )?failure|Segmentation fault|MPI_ABORT", line))
        if layout:
            test.layout = int(layout[1]), int(layout[2])
        elif title := re.match(r"# OSU (MPI|NCCL)(-\S+)? (.*?) Test", line):
            test.program, test.name = f"OSU {title[1]}", title[3].removesuffix(" Latency")
            test.on_gpus = bool(title[2]) or title[1] == "NCCL"
        elif line.startswith("# Collective test starting:"):
            test.name = words[-1].removesuffix("_mpi").removesuffix("_perf")
        elif device := _RANK.match(line):
            test.devices[int(device[1])] = device[2], device[3]
        elif is_header:
            test.header = re.split(r"\s{2,}", line[1:].strip()) if words[0] == "Size" else words
        elif verdict := re.search(r"Out of bounds values\s*:\s*(\d+)", line):
            test.verdict = "failed" if verdict[1].strip("0") else "passed"
        elif test.header and len(words) > 1 and line[0] != "#" and re.fullmatch(r"\d{1,15}", words[0]):
            lacks_operation = "redop" in test.header and not set(words) & _REDUCTIONS
            if len(words) >= len(test.header) - lacks_operation:
                test.rows.append(words)
            else:
                test.damaged += 1
    return tests


def _result(test: _Test, path: Path, number: int) -> CommRun:
    osu = test.program != "nccl-tests"
    collective = (
        _COLLECTIVES.get(re.sub("[-_]", "", test.name.lower())) if test.name else _unnamed(test, path)
    )
    if not collective or (osu and collective != "allreduce"):
        raise BadInput(
            f"{path} is from the test {test.name[:40]}, which cannot be used. Give an allreduce test."
        )
    times: dict[int, list[float]] = defaultdict(list)
    wrong, factors, damaged = set(), [], test.damaged
    for words in test.rows:
        try:
            seconds, busbw, failed = _osu_row(words) if osu else _nccl_row(test, words, collective)
        except (ValueError, IndexError):
            damaged += 1
            continue
        if (size := int(words[0])) and 0 < seconds < 1e6:
            times[size].append(seconds)
            wrong |= {size} if failed else set()
            factors += [(busbw * seconds / size, 0.005e9 * seconds / size)] if busbw else []
    if not times:
        raise BadInput(f"{path} has no measured times. Did the test fail?")
    ranks, hosts = _layout(test, path, collective, min(factors, key=lambda each: each[1], default=None))
    sizes = np.array(sorted(times))
    medians = np.array([statistics.median(times[size]) for size in sizes])
    flags = {}
    if wrong or test.verdict == "failed":
        flags["wrong_values"] = f"{collective} gave wrong values" + (
            f" at {min(wrong):,} bytes" if wrong else ""
        )
    if damaged or not (osu or test.verdict):
        flags["incomplete"] = "some of its lines are damaged" if damaged else "it ends before the test did"
    processor = next((gpu for _, gpu in test.devices.values()), "")
    return CommRun(
        status="complete",
        sync="mpi" if test.program == "OSU MPI" else "nccl",
        device="gpu" if test.on_gpus else "cpu",
        world_size=ranks,
        started="",
        command=f"{test.program}, test {number + 1}",
        ranks=Ranks.from_columns(ranks, {"host": hosts, "processor": processor}),
        collectives={
            collective: Sizes(sizes, medians, medians[:, None], 0 * sizes, ~np.isin(sizes, [*wrong]))
        },
        settings=StoredSettings(program=test.program),
        exchange=Exchange(transport=test.program),
        flags=flags,
        path=path,
    )


def _osu_row(words: Sequence[str]) -> tuple[float, float, bool]:
    """Returns the mean over the ranks, which is the only time that it always prints."""
    return float(words[1]) / 1e6, 0, "Fail" in words


def _unnamed(test: _Test, path: Path) -> str:
    """Older versions do not name their test, but its columns tell most of them apart."""
    words = test.rows[-1]
    if test.header[0] != "size" and "op" not in test.header:
        raise BadInput(f"{path} does not say which collective it measured. {_NAME_HINT}")
    labels = dict(zip(test.header, words, strict=False))
    reduces = bool(set(words) & (_REDUCTIONS - {"none"}))
    has_root = len(words) >= len(test.header) and labels.get("root", "-1") != "-1"
    bits = re.search(r"\d+$", labels.get("type", ""))
    element_bytes = int(bits[0]) // 8 if bits else {"half": 2, "double": 8}.get(labels.get("type", ""), 4)
    is_split = words[1].isdecimal() and int(words[1]) * element_bytes * 2 <= int(words[0])
    is_checked = words[-5:-4] != ["N/A"]
    is_only_out_of_place = is_checked and words[-1] == "N/A"
    if has_root:
        possible = ["gather", "scatter"] if is_split else ["reduce" if reduces else "broadcast"]
    elif reduces:
        possible = ["reduce_scatter" if is_split else "sendrecv" if is_only_out_of_place else "allreduce"]
    elif is_checked:
        possible = ["alltoall" if is_only_out_of_place else "allgather"]
    else:
        possible = ["alltoall", "allgather"]
    if len(possible) > 1:
        raise BadInput(f"{path} may be from {' or from '.join(possible)}. {_NAME_HINT}")
    return possible[0]


def _nccl_row(test: _Test, words: Sequence[str], collective: str) -> tuple[float, float, bool]:
    """Returns the seconds and the bus bandwidth in place, and whether either variant had wrong values."""
    missing = max(0, len(test.header) - len(words))  # some versions print no operation for a gather
    places = [n - missing for n, name in enumerate(test.header) if name == "algbw"]
    places = places[:1] if collective in _NOT_IN_PLACE else places
    counts = [words[place + 2] for place in places] if "#wrong" in test.header else []
    unit = 1e-3 if test.header[0] == "bytes" else 1e-6  # the versions for NCCL 2.2 and before
    seconds, busbw = float(words[places[-1] - 1]) * unit, float(words[places[-1] + 1]) * 1e9
    return seconds, busbw, any(each != "N/A" and float(each) > 0 for each in counts)


def _layout(
    test: _Test, path: Path, collective: str, factor: tuple[float, float] | None
) -> tuple[int, list[str]]:
    """Returns the ranks and their hosts. `factor` is bus over algorithm bandwidth, with its error."""
    ranks, nodes = test.layout or (max(test.devices, default=-1) + 1, 0)
    if not ranks and factor and collective == "allreduce" and 1 <= factor[0] + factor[1] < 2:
        fewest, most = (2 / (2 - factor[0] * (1 + sign * 1e-4) - sign * factor[1]) for sign in (-1, 1))
        ranks = math.floor(most) if math.floor(most) == math.ceil(fewest) else 0
    if not (ranks or test.layout):
        return 1, [""]
    if not 2 <= ranks <= MOST_RANKS or nodes > ranks or (test.layout and not nodes):
        raise BadInput(f"{path} must be from 2 to {MOST_RANKS:,} ranks, with at least one on each node.")
    if factor and abs(factor[0] - bus_factor(collective, ranks)) > factor[1] + 0.02:
        raise BadInput(
            f"{path}: its bus bandwidth is not that of {collective} on {ranks} ranks. It may be from another "
            "collective, or lack some lines."
        )
    if nodes or len(test.devices) < ranks:
        return ranks, [f"node {rank * nodes // ranks + 1}" if nodes else "" for rank in range(ranks)]
    return ranks, [test.devices[rank][0] for rank in range(ranks)]
