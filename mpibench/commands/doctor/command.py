"""Check MPI, the launcher, Horovod, the GPUs, binding, data and the output folder, and say how to fix each.

Run it alone, and then as you would the training: `srun -n 8 mpibench doctor`.
"""

import importlib.util
import os
from collections.abc import Sequence

from mpibench import errors
from mpibench.commands.acceptance_options import acceptance_options, add_acceptance_options
from mpibench.commands.doctor.check import Check, failure_of, show
from mpibench.config.arguments import Parser
from mpibench.config.comm import CommSettings
from mpibench.config.options import add_options, settings_from_options
from mpibench.rank.entry import exit_with_error, run_rank, should_report
from mpibench.runtime.world import import_mpi, mpi_library
from mpibench.schedulers.detection import detect_launch

_SETTINGS = {"model", "size", "framework", "dataset", "data_dir", "sync", "interface", "device", "gpus"}
_SETTINGS |= {"threads", "bind", "output", "timeout"}
_PAIR_BYTES = 2**22


def main(argv: Sequence[str]) -> int:
    parser = Parser("mpibench doctor", __doc__, usage="%(prog)s [OPTIONS]")
    parser.json_switch()
    add_acceptance_options(parser, "also check the links between the nodes, and exit with 1 on any warning")
    add_options(parser, only=_SETTINGS)
    try:
        given = vars(parser.parse(argv))
        if not importlib.util.find_spec("torch") and importlib.util.find_spec("tensorflow"):
            given.setdefault("framework", "tensorflow")
        settings = settings_from_options(given)
        links = CommSettings(("allreduce",), 8, _PAIR_BYTES, 2, "nodes", 60, **acceptance_options(given))
    except errors.BadInput as error:
        return exit_with_error(error)
    launch = detect_launch(os.environ)
    alone = [] if launch.launcher.starts_ranks else _launcher_checks()

    def without_world(error: errors.BadInput) -> int:
        findings = [Check("mpi", "failed", str(error), _fix_for(error)), *alone]
        if should_report(launch, error):
            show(findings, given["json"])
        return exit_with_error(failure_of(findings) or error)

    command = ["mpibench", "doctor", *argv]
    program = "mpibench.commands.doctor.program"
    return run_rank(
        settings,
        command,
        program,
        alone,
        given["json"],
        links,
        without_world=without_world,
        calls_mpi_from_threads=links.strict or bool(given["expect"]),
    )


def _launcher_checks() -> list[Check]:
    """Before MPI starts, as a process that has started it may not run a launcher."""
    from mpibench.commands.doctor.launchers import check_job, check_mpiexec, check_slurm

    try:
        import_mpi()
    except errors.BadInput:
        return []
    return list(filter(None, [check_job(), check_mpiexec(mpi_library()), check_slurm(mpi_library())]))


def _fix_for(error: errors.BadInput) -> str:
    if isinstance(error, errors.Fixable) and error.fix:
        return error.fix
    return detect_launch(os.environ).launcher.mismatch_fix(mpi_library(), "mpibench doctor")
