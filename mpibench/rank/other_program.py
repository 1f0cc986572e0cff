"""Places another program on one rank, and times it as a whole process. A sweep starts this for each rank.

It never starts MPI, so that the program can. The ranks hand their times to rank 0 through files.
"""

import json
import os
import resource
import shlex
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from mpibench import __version__, errors
from mpibench.base.processes import die_with_parent
from mpibench.base.redaction import reveal, reveal_environment
from mpibench.config.arguments import Parser
from mpibench.config.options import add_options, format_value, settings_from_options
from mpibench.config.roles import DESCRIBES_WORK
from mpibench.config.settings import Settings, settings_with
from mpibench.rank.inputs import command_inputs
from mpibench.rank.placing.without_mpi import add_links, oversubscription, place_program
from mpibench.rank.saving.result_writer import ResultWriter, new_result
from mpibench.results.arrays import Steps
from mpibench.results.destination import check_destination
from mpibench.results.run import Run
from mpibench.results.variables import relevant_environment
from mpibench.schedulers.detection import detect_launch


def main(argv: Sequence[str]) -> None:
    parser = Parser("python -m mpibench.other_program", __doc__)
    add_options(parser)
    parser.add_argument("--ranks-per-node", type=int, default=1)
    parser.add_argument(
        "--program", type=json.loads, required=True, help="the program and its arguments, as a JSON list"
    )
    parser.add_argument("--digest", help="a hash of the program's files, which tells their versions apart")
    given = vars(parser.parse(argv))
    program, per_node, digest = map(given.pop, ("program", "ranks_per_node", "digest"))
    settings, launch = settings_from_options(given, own_program=True), detect_launch(os.environ)
    parts = Path(f"{settings.output}.ranks")
    parts.mkdir(parents=True, exist_ok=True)

    environment = relevant_environment(os.environ)
    reveal_environment()
    placement, row = place_program(settings, launch.local_rank, per_node)
    passed = {**given, "rank": launch.rank, "ranks": launch.size, "threads": row["threads"]}
    os.environ |= {
        f"MPIBENCH_{key.upper()}": format_value(value) for key, value in passed.items() if key != "output"
    }
    row |= _timed(program, given.get("timeout") and settings.timeout) | {"warnings": placement.warnings}
    (parts / f".{launch.rank}").write_text(json.dumps(row))
    (parts / f".{launch.rank}").replace(parts / str(launch.rank))
    if launch.rank:
        return

    while sum(not path.name.startswith(".") for path in parts.iterdir()) < launch.size:
        time.sleep(0.1)  # if another rank fails, the launcher ends this one
    rows = [json.loads((parts / str(rank)).read_text()) for rank in range(launch.size)]
    began = min(each["began"] for each in rows)
    workload = {"file_digest": digest} | command_inputs(list(map(reveal, program)), began, parts)
    topology = add_links(rows, placement.topology)
    groups = {"hardware": placement.boundaries, "environment": environment, "topology": topology}
    run = _run(settings, given, program, rows, workload=workload, **groups)
    path = ResultWriter(check_destination(settings.output)).save(run)
    shutil.rmtree(parts)
    print(f"{run.seconds():.3f} s on the slowest rank; saved {path}", flush=True)


def _timed(program: Sequence[str], timeout: float | None) -> dict[str, Any]:
    """Its progress cannot be seen, so `timeout` limits its whole time, and only if it was given."""
    # Launchers signal the program too. It gets to answer, but whatever it then exits with is no result.
    heard: list[int] = []
    signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
    revealed, started = list(map(reveal, program)), time.time()
    began = time.perf_counter()
    try:
        # Open files are passed on, as MPICH's ranks reach their launcher through one.
        process = subprocess.Popen(revealed, close_fds=False, preexec_fn=die_with_parent)
    except OSError as error:
        raise errors.BadInput(f"cannot run {program[0]}: {error.strerror}.") from None
    # Not wait(timeout), which polls, and would add up to 50 ms to the time.
    signal.signal(signal.SIGALRM, lambda *_: _kill_with_children(process.pid))
    signal.setitimer(signal.ITIMER_REAL, timeout or 0)
    code = process.wait()
    seconds = time.perf_counter() - began
    signal.setitimer(signal.ITIMER_REAL, 0)
    if code and timeout and seconds >= timeout:
        where = f"{shlex.join(program)} on {socket.gethostname()}"
        raise errors.MpibenchError(f"the command ran longer than --timeout, {timeout:g} s: {where}.")
    if heard:
        time.sleep(1)  # once one rank fails, the launcher kills those that are still answering
        raise errors.Interrupted("interrupted.")
    if code:
        how = f"exited with {code}" if code > 0 else f"was killed by signal {-code}"
        raise errors.MpibenchError(f"{shlex.join(program)} {how} on {socket.gethostname()}.")
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    return {"process_seconds": seconds, "peak_memory_bytes": peak_bytes, "began": started}


def _kill_with_children(pid: int) -> None:
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.Error):
                process.kill()


def _run(
    settings: Settings,
    given: Mapping[str, Any],
    program: Sequence[str],
    rows: Sequence[Mapping[str, Any]],
    **groups: Any,
) -> Run:
    # What the other settings mean to the program is unknown, so each of them tells runs apart.
    names = sorted((given.keys() - {"model"}) & set(settings_with(DESCRIBES_WORK)))
    arguments = " ".join(f"{name}={given[name]}" for name in names)
    asked = {name: getattr(settings, name) for name in given}
    return new_result(
        Run,
        rows,
        [row["warnings"] for row in rows],
        status="complete",
        model=settings.model,
        framework="command",
        sync="own",
        global_batch_size=0,
        command=shlex.join(program),
        steps=Steps.none(len(rows)),
        settings=asked | {"program": shlex.join(program), "arguments": arguments or None},
        software={"mpibench": __version__},
        flags=oversubscription(rows),
        **groups,
    )
