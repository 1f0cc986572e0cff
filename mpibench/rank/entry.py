"""The edge of a rank's process: what must precede MPI, and how every kind of error ends the job."""

import gc
import importlib
import os
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress

from mpibench import errors
from mpibench.launching import Launch, detect_launch
from mpibench.rank.nccl_log import close_log
from mpibench.rank.world import Shared, World, join_world, started_world
from mpibench.settings import Settings


def run_rank(settings: Settings, command: Sequence[str], program: str, *arguments: object) -> int:
    """`program` is a module with `run(settings, preparation, world, *arguments)`."""
    gc.disable()  # until training begins: it would spend a fifth of the frameworks' imports finding nothing
    from mpibench.rank.preparation import prepare

    launch = detect_launch(os.environ)
    try:
        preparation = prepare(settings, command)
        world = join_world(launch)
    except errors.BadInput as error:
        return refuse(error)
    try:
        return int(importlib.import_module(program).run(settings, preparation, world, *arguments))
    except Shared as shared:
        if world.rank == 0:
            errors.show(shared.error)
        world.comm.Barrier()
        return shared.error.exit_code
    except KeyboardInterrupt:
        return _abort(world, errors.Interrupted("interrupted."), quiet=world.rank > 0)
    except errors.MpibenchError as error:
        return _abort(world, error)
    except Exception as error:
        traceback.print_exc()
        return _abort(world, errors.MpibenchError(f"{type(error).__name__}: {error}"))


def refuse(error: errors.BadInput) -> int:
    """End on an error that every rank has met before training. Rank 0 alone reports it."""
    launch = detect_launch(os.environ)
    if launch.rank == 0:
        errors.show(error)
    if launch.launcher != "none" and launch.size > 1:
        _wait_for_rank_0(launch)
    return error.exit_code


def _wait_for_rank_0(launch: Launch) -> None:
    # The launcher may kill rank 0 before it has printed, as soon as another rank exits.
    with suppress(errors.BadInput):
        (started_world() or join_world(launch)).comm.Barrier()
        if (world := started_world()) and world.size == launch.size:
            return
    time.sleep(3 if launch.rank else 0)  # there is no world to meet in


def _abort(world: World, error: errors.MpibenchError, quiet: bool = False) -> int:
    """End on an error that only this rank knows of; the others would wait for it for ever."""
    if not quiet:
        where = f"rank {world.rank} on {world.host}: " if world.size > 1 else ""
        errors.show(type(error)(f"{where}{error}"))
    if world.size > 1:
        close_log()
        sys.stdout.flush()
        world.comm.Abort(error.exit_code)
    return error.exit_code
