"""How a job is ended, once a sentinel has decided that it must be."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from mpibench.watchdog.processes import module_command

_HELPER_SECONDS = 4


class Ending(NamedTuple):
    message: str  # empty if it is not ours to say
    exit_code: int = 1
    detail: str = ""  # a traceback
    out_of_reach: bool = False  # some rank has no sentinel that would end it
    killed: bool = False  # from outside


def announce(ending: Ending) -> None:
    if ending.message:
        with suppress(OSError):
            text = f"{ending.detail}mpibench: error: {ending.message}\n"
            os.write(sys.stderr.fileno(), text.encode(errors="backslashreplace"))


async def mark_failed(result: str, message: str) -> None:
    await _run(module_command("mpibench.results.snapshot", result, message, site_packages=True))


async def cancel_step() -> None:
    """Without --kill-on-bad-exit, srun would wait for the ranks that we cannot reach. mpirun kills them."""
    await _run(["scancel", "--signal=KILL", f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"])


async def _run(command: list[str]) -> None:
    with suppress(OSError, ValueError, subprocess.TimeoutExpired):
        await asyncio.to_thread(subprocess.run, command, capture_output=True, timeout=_HELPER_SECONDS)
