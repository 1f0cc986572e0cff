"""Finds and reads the results, timing tables, traces and logs under the paths that a user gave."""

import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from mpibench.base.forking import call_all
from mpibench.base.formatting import count
from mpibench.errors import BadInput, unknown
from mpibench.results import link_logs
from mpibench.results.comm import CommRun
from mpibench.results.destination import SUFFIXES
from mpibench.results.failure import Failure, read_failure
from mpibench.results.hdf5 import read_result
from mpibench.results.nccl_logs import NcclLog, is_nccl_log, read_nccl_log
from mpibench.results.other_files import what_else
from mpibench.results.rounds import point_of, rounds_among
from mpibench.results.run import Run
from mpibench.results.stored_prediction import StoredPrediction, read_prediction
from mpibench.results.tables.reading import TABLE_SUFFIXES, NoLaunches, read_timing_table
from mpibench.results.tables.roles import Choices, parse_choices, same_header
from mpibench.results.traces import files as trace_files
from mpibench.results.traces.rank_trace import RankTrace, read_rank_traces
from mpibench.results.traces.trace import Trace, traces_of

_SMALL_BYTES = 2**24
_OF_A_LAUNCH = re.compile(r"\.(h5|hdf5|txt|log|out|failed\.json)[ :,]", re.IGNORECASE)
_RECORDS = Failure.SUFFIX, StoredPrediction.SUFFIX


@dataclass(frozen=True)
class Collection:
    runs: Sequence[Run]
    failures: Sequence[Failure] = ()  # a sweep's launches that left no result
    skipped: Sequence[str] = ()  # why files in a folder could not be read
    comms: Sequence[CommRun] = ()
    predictions: Sequence[StoredPrediction] = ()
    traces: Sequence[Trace] = ()
    nccl_logs: Sequence[NcclLog] = ()

    @property
    def unread_launches(self) -> list[str]:
        """Returns why files that are of a launch could not be read. A test that crashes leaves those."""
        return [reason for reason in self.skipped if _OF_A_LAUNCH.search(reason)]

    @classmethod
    def of(
        cls,
        results: Sequence[Run | CommRun],
        failures: Sequence[Failure],
        skipped: Sequence[str] = (),
        prediction_files: Iterable[Path] = (),
    ) -> "Collection":
        predictions, unread = [], []
        for file in prediction_files:
            try:
                predictions.append(read_prediction(file))
            except BadInput as error:
                unread.append(str(error))
        runs = [each for each in results if isinstance(each, Run)]
        comms = [each for each in results if isinstance(each, CommRun)]
        return cls(runs, failures, [*skipped, *unread], comms, predictions)


def collect(
    paths: Sequence[Path], processes: int = 1, choices: Choices = (), every_round: bool = False
) -> Collection:
    """A file that was named, rather than found in a folder, must be readable. `choices` are of --column."""
    skipped: list[str] = []
    files = list(dict.fromkeys(file for path in paths for file in files_at(path, skipped, every_round)))
    records = [file for file in files if file.name.endswith(Failure.SUFFIX)]
    predictions = [file for file in files if file.name.endswith(StoredPrediction.SUFFIX)]
    files = [file for file in files if not file.name.endswith(_RECORDS)]
    others = [file for file in files if file.suffix.lower() not in SUFFIXES]
    traced, logs = list(filter(trace_files.is_trace, others)), list(filter(is_nccl_log, others))
    traces = _read_traces(traced, set(paths), processes, skipped)
    only_logs = {file for file in logs if not link_logs.is_link_log(file)}
    files = [file for file in files if file not in only_logs.union(traced)]
    # A large result stays mapped in this process, where sending it from another would copy it.
    small = [file for file in files if file.stat().st_size < _SMALL_BYTES]
    readings = call_all(
        [partial(read_launches, file, choices) for file in small], min(processes, len(small) // 20)
    )
    read = dict(zip(small, readings, strict=True))
    results: dict[str, Run | CommRun] = {}
    named, has_results = set(paths), any(file.suffix.lower() in SUFFIXES for file in files)
    for file in files:
        if isinstance(reading := read.get(file) or read_launches(file, choices), BadInput):
            if file in named:
                raise reading
            skipped += [] if isinstance(reading, NoLaunches) else [str(reading)]
        elif traced and file.suffix.lower() in TABLE_SUFFIXES and file not in named and _is_table(reading):
            skipped.append(
                f"{file} has a table, which may be made from the traces beside it. Name it to read it."
            )
        elif file.suffix.lower() == ".md" and has_results and file not in named:
            skipped.append(f"{file} has a table, which may repeat the results beside it. Name it to read it.")
        else:
            for each in reading:
                # A launch that was given twice, copied, or also written to a table is no repeat of itself.
                if (key := launch_id(each)) not in results or getattr(results[key], "reported", None):
                    results[key] = each
    failures = {file.resolve(): read_failure(file) for file in records}
    skipped += [f"{file} is damaged." for file, failure in failures.items() if not failure]
    if not (results or traces or logs or any(failures.values())):
        where = ", ".join(map(str, paths))
        raise BadInput("\n".join([f"no results in {where}. `python -m mpibench.train` makes one.", *skipped]))
    found = Collection.of(list(results.values()), list(filter(None, failures.values())), skipped, predictions)
    return replace(found, traces=traces, nccl_logs=list(map(read_nccl_log, logs)))


def _is_table(reading: Sequence[Run | CommRun]) -> bool:
    return any(isinstance(each, Run) for each in reading)


def _read_traces(files: Sequence[Path], named: set[Path], processes: int, skipped: list[str]) -> list[Trace]:
    def read(file: Path) -> Sequence[RankTrace] | BadInput:
        try:
            return read_rank_traces(file)
        except BadInput as error:
            return error

    # A trace that lies there both packed and unpacked counts once.
    distinct = list({str(file.resolve()).removesuffix(".gz"): file for file in files}.values())
    if any(file.stat().st_size > _SMALL_BYTES for file in distinct):
        processes = 1  # each takes much memory
    ranks: list[RankTrace] = []
    readings = call_all([partial(read, file) for file in distinct], min(processes, len(distinct) // 2))
    for file, reading in zip(distinct, readings, strict=True):
        if not isinstance(reading, BadInput):
            ranks += reading
        elif file in named:
            raise reading
        else:
            skipped.append(str(reading))
    return traces_of(ranks)


def collect_each(
    groups: Sequence[Sequence[Path]], columns: Sequence[str], processes: int = 1, every_round: bool = False
) -> list[Collection]:
    """`columns` are the values of --column. Each must name a column of some table."""
    choices = parse_choices(columns)
    collections = [collect(paths, processes, choices, every_round) for paths in groups]
    runs = (run for collection in collections for run in collection.runs)
    headers = dict.fromkeys(header for run in runs if run.reported for header in run.reported.headers)
    for _, typed in choices:
        if not any(same_header(typed, header) for header in headers):
            raise (
                unknown("--column header", typed, headers) if headers else BadInput("--column needs a table.")
            )
    return collections


def launch_id(result: Run | CommRun) -> str:
    if isinstance(result, Run) and result.reported:
        return str(
            result.settings.launch or f"{result.path and result.path.resolve()}:{result.reported.line}"
        )
    digest = hashlib.sha256(f"{result.started} {result.command}".encode(errors="replace"))
    digest.update(result.ranks.process_seconds.tobytes())
    if not result.started:  # another program wrote it, and only its place tells it from its like
        digest.update(bytes(result.path.resolve()) if result.path else b"")
    return f"L{digest.hexdigest()[:16]}"  # with a letter, or a spreadsheet may make a number of it


def read_launches(file: Path, choices: Choices) -> Sequence[Run | CommRun] | BadInput:
    try:
        if file.suffix.lower() not in SUFFIXES and link_logs.is_link_log(file):
            return link_logs.read_link_log(file)
        if file.suffix.lower() not in SUFFIXES and (words := what_else(file)):
            raise BadInput(f"{file} is {words}")
        return (
            read_timing_table(file, choices) if file.suffix.lower() in TABLE_SUFFIXES else [read_result(file)]
        )
    except BadInput as error:
        return error


def files_at(path: Path, skipped: list[str], every_round: bool = False) -> list[Path]:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        raise BadInput(
            f"{path} does not exist. Give result files, timing tables, traces, or folders of them."
        ) from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        raise BadInput(f"{path} is a pipe or a device. Save its content as a file.")
    return sorted(_files_below(path, skipped, every_round)) if stat.S_ISDIR(mode) else [path]


def _files_below(top: Path, skipped: list[str], every_round: bool) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        skipped.append(f"cannot read {error.filename}: {error.strerror}.")

    for folder, folders, names in os.walk(top, onerror=unreadable):
        folders[:] = [name for name in folders if not name.startswith(".mpibench-")]
        rounds = [] if every_round else rounds_among(Path(folder, name) for name in folders)
        if rounds:  # results beside them are from a release that had no rounds
            own = list(filter(point_of, names))
            names[:] = [name for name in names if name not in own]
            folders[:] = [name for name in folders if Path(folder, name) not in rounds[:-1]]
            if earlier := len(rounds) - 1 + bool(own):
                skipped.append(
                    f"{count(earlier, 'earlier round')} in {folder}. `mpibench history` shows them all."
                )
        for path in (Path(folder, name) for name in folders):
            if os.path.islink(path) and not path.resolve().is_relative_to(top.resolve()):  # noqa: PTH114
                skipped.append(f"{path} is a link to another folder. Name it to read it.")
        for path in (Path(folder, name) for name in names if not name.startswith(".")):
            if path.suffix.lower() in link_logs.SUFFIXES:
                if os.path.isfile(path) and (link_logs.is_link_log(path) or is_nccl_log(path)):  # noqa: PTH113
                    yield path
            elif path.suffix.lower() in trace_files.SUFFIXES and not path.name.endswith(_RECORDS):
                if os.path.isfile(path) and trace_files.is_trace(path):  # noqa: PTH113
                    yield path
            elif path.suffix.lower() in (*SUFFIXES, ".csv", ".tsv", ".md") or path.name.endswith(_RECORDS):
                try:
                    if stat.S_ISREG(path.stat().st_mode):
                        yield path
                    else:
                        skipped.append(f"{path} is a pipe or a device, and not a file.")
                except OSError as error:
                    unreadable(error)
