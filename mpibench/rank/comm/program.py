"""One rank's whole job under `mpibench comm`: place, measure, record."""

import gc
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mpibench.backends.collectives import CollectiveBackend, HostCollectives
from mpibench.backends.selection import (
    configure_environment,
    load_backend,
    make_collectives,
    resolve_sync,
    why_no_horovod,
)
from mpibench.config.comm import CommSettings
from mpibench.config.knobs import variables_of
from mpibench.config.registry import EXCHANGES, FRAMEWORKS, HOST_EXCHANGE
from mpibench.config.settings import Settings
from mpibench.errors import BadInput, MpibenchError
from mpibench.hardware.accelerators.vendor import Gpu
from mpibench.rank.comm.cards import card_fault, describe_cards, untested_cards
from mpibench.rank.comm.devices import measure_devices
from mpibench.rank.comm.pairwise import TIMED_OUT, measure_pairs
from mpibench.rank.comm.rounds import plan_rounds
from mpibench.rank.comm.timing import burst_seconds, cpu_seconds_per_byte, time_collective
from mpibench.rank.placing.placement import place, require_framework
from mpibench.rank.placing.record import record_placement
from mpibench.rank.saving import provenance
from mpibench.rank.saving.checks import network_warnings
from mpibench.rank.saving.result_writer import ResultWriter, new_result
from mpibench.rank.startup import Startup
from mpibench.render.progress import Progress
from mpibench.results.acceptance import judge
from mpibench.results.arrays import Ranks
from mpibench.results.comm import CommRun, Pairs, Sizes
from mpibench.results.destination import check_destination
from mpibench.results.device_speeds import device_problems
from mpibench.results.expectation import LEAST_BYTES, OF_EXPECTED, read_expectation
from mpibench.runtime.network import find_connection
from mpibench.runtime.tuning import apply_knobs
from mpibench.runtime.world import World

_OF_JUDGING = ("expected", "expected_from", "strict", "devices")


def run(
    settings: Settings,
    startup: Startup,
    world: World,
    request: CommSettings,
    show: Callable[[CommRun, Path], None],
) -> int:
    placement = place(settings, startup.found, world)
    gpu = placement.gpu
    configure_environment(settings)
    with world.share_errors():
        if world.size < 2 and not request.devices:
            raise BadInput("a link needs two ranks. Start `mpibench comm` with `srun -n 2` or `mpirun -n 2`.")
        destination = check_destination(settings.output) if world.rank == 0 else None
        needs_framework = gpu or settings.sync not in ("auto", HOST_EXCHANGE)
        backend = load_backend(settings.framework) if needs_framework else None
        if backend:
            require_framework(placement, backend)
    placement_record = record_placement(
        world, placement.topology, gpu, placement.visible, placement.cores.threads, settings.link
    )
    rails = placement_record.rails
    row = placement_record.row | {"card_fault": card_fault(world, gpu, rails)}
    ranks = Ranks.from_rows(world.comm.allgather(row))
    with world.share_errors():
        sync = _library(settings, gpu, request)
        between = _between(request, ranks)
        expectation = expectation_settings(request, ranks, between) if world.rank == 0 else {}
    link = find_connection(world, settings.interface, sync, gpu)
    tuning = apply_knobs(settings, startup.tuning, world, placement.cores.threads, link, sync=sync)
    startup.watchdog.stage("measuring links")
    library: CollectiveBackend = HostCollectives(world.comm)
    if gpu or sync != HOST_EXCHANGE:
        threads = placement.cores.threads
        library = make_collectives(settings.framework, sync, world, link.interface, gpu, threads)
    gc.enable()
    collectives, pairs = {}, None
    if between:
        with _progress(world, len(plan_rounds(ranks, between)[0])) as advance:
            pairs = measure_pairs(
                library, world, ranks, between, request, advance, least_of(expectation, world)
            )
    elif request.devices:
        row |= measure_devices(library, world.comm, ranks, bool(gpu))
    else:
        collectives = _over_sizes(library, world, request, _measurable(request, sync))
    side_effects = {}
    if "allreduce" in collectives and not gpu and request.max_bytes >= LEAST_BYTES:
        side_effects["cpu_seconds_per_byte"] = cpu_seconds_per_byte(library, world.comm, LEAST_BYTES)
        if link.nodes > 1:
            side_effects["burst_seconds"] = burst_seconds(library, world.comm, LEAST_BYTES)

    startup.watchdog.stage("saving", saves=True)
    exchange = link.describe(library.library, world) | {"staged_through_host": library.staged} | side_effects
    exchange["rated_bits_per_second"] = link.rated_bits_per_second(exchange, world)
    exchange |= describe_cards(world, rails, exchange, placement_record.topology)
    rows = world.comm.gather(row | {"process_seconds": provenance.process_seconds()})
    own_warnings = placement.warnings | network_warnings(exchange)
    if between == "nodes":
        own_warnings |= untested_cards(rails, placement.topology)
    if library.staged:
        own_warnings["staged_through_host"] = (
            "buffers went through host memory, so the GPUs' own links were not measured"
        )
    all_warnings = world.comm.gather(own_warnings)
    faults, problems = _faults(collectives, pairs), list[str]()
    with world.share_errors():
        if destination:
            asked = {name: getattr(settings, name) for name in CommSettings.SETTINGS}
            measured = {k: v for k, v in msgspec.to_builtins(request).items() if k not in _OF_JUDGING}
            software = provenance.software_versions(*EXCHANGES[sync].packages, gpu=gpu)
            result = new_result(
                CommRun,
                rows,
                all_warnings,
                status="complete",
                sync=sync,
                device=placement.device,
                command=shlex.join(startup.command),
                collectives=collectives,
                pairs=pairs,
                settings=asked | measured | expectation | {"sync": sync, "pairwise": between},
                exchange=exchange,
                tuning={"situation": str(tuning.situation)} | variables_of(tuning.knobs),
                software=software | (backend.versions() if backend else {}),
                environment=startup.environment,
                topology=placement_record.topology,
                flags=faults,
            )
            show(result, ResultWriter(destination).save(result))
            problems = [*judge(result).problems, *device_problems(result)]
    if "timed_out" in faults:
        # MPI cannot end in order while a call hangs, so rank 0 aborts the world as the others wait here.
        if world.rank == 0:
            raise MpibenchError(f"{faults['timed_out']}.")
        world.comm.Barrier()
    with world.share_errors():
        if faults:
            raise MpibenchError(f"{faults['wrong_values']}. The result is saved.")
        if problems and request.strict:
            raise MpibenchError(f"--strict: {problems[0]}")
    return 0


def least_of(expectation: Mapping[str, Any], world: World) -> float:
    """Collective. The bandwidth that meets rank 0's expectation."""
    return float(OF_EXPECTED * world.comm.bcast(expectation.get("expected_bytes_per_second", 0)))


def expectation_settings(request: CommSettings, ranks: Ranks, between: str | None) -> dict[str, object]:
    across = len(set(ranks.host)) > 1 and between != "ranks"
    if not (text := request.expected[across]):
        return {}
    usable = "allreduce" in request.collectives and request.max_bytes >= LEAST_BYTES
    if not usable and request.expected_from != "--expect":
        return {}
    if "allreduce" not in request.collectives:
        raise BadInput("--expect is for an allreduce. Add it to --collective.")
    found = read_expectation(
        text, request.expected_from, across, request.max_bytes, 2 if between else len(ranks.host)
    )
    return {"expected_bytes_per_second": found.bytes_per_second, "expected_from": found.source}


def _library(settings: Settings, gpu: Gpu | None, request: CommSettings) -> str:
    """Left open, it is what shows the link best: NCCL on GPUs, and otherwise MPI itself."""
    sync, framework = settings.sync, settings.framework
    if sync == "auto":
        sync = FRAMEWORKS[framework].gpu_collectives if gpu else HOST_EXCHANGE
    if (gpu or sync != HOST_EXCHANGE) and framework not in EXCHANGES[sync].measurable_in:
        raise BadInput(f"comm cannot measure --sync {sync} on {framework}'s tensors. Use --sync auto.")
    if request.collectives and not _measurable(request, sync):
        raise BadInput(f"--sync {sync} has no sendrecv. Use --sync auto.")
    if EXCHANGES[sync].negotiates and request.pairwise:
        raise BadInput(f"with --sync {sync}, one pair that hangs would block all pairs. Use --sync auto.")
    return resolve_sync(sync, why_no_horovod(settings.framework, gpu) if sync == "horovod" else None)


def _measurable(request: CommSettings, sync: str) -> list[str]:
    """Horovod has no messages between two ranks."""
    return [name for name in request.collectives if name != "sendrecv" or not EXCHANGES[sync].negotiates]


def _between(request: CommSettings, ranks: Ranks) -> str | None:
    nodes = len(set(ranks.host))
    between = request.pairwise if request.pairwise != "auto" else "nodes" if nodes > 1 else "ranks"
    if between == "nodes" and nodes == 1:
        raise BadInput("--pairwise nodes needs ranks on two nodes or more, and all are on one.")
    if between == "ranks" and nodes == len(ranks.host):
        raise BadInput("--pairwise ranks needs two ranks or more on a node, but each node has only one.")
    return between


def _over_sizes(
    library: CollectiveBackend, world: World, request: CommSettings, names: Sequence[str]
) -> dict[str, Sizes]:
    sizes = {name: request.sizes(name, world.size) for name in names}
    tables = {}
    with _progress(world, sum(map(len, sizes.values()))) as advance:
        for name in sizes:
            timings = []
            for size in sizes[name]:
                timings.append(time_collective(library, world.comm, name, size))
                advance()
            tables[name] = Sizes(*map(np.array, zip(*timings, strict=True)))
    return tables


def _faults(collectives: dict[str, Sizes], pairs: Pairs | None) -> dict[str, str]:
    faults = {}
    for name, sizes in collectives.items():
        if not sizes.correct.all():
            faults["wrong_values"] = f"{name} gave wrong values at {sizes.bytes[~sizes.correct][0]:,} bytes"
    if pairs and "wrong values" in pairs.outcome:
        faults["wrong_values"] = "a pair's allreduce gave wrong values"
    if pairs and TIMED_OUT in pairs.outcome:
        faults["timed_out"] = "a pair did not finish within --pair-timeout, and may have slowed later ones"
    return faults


@contextmanager
def _progress(world: World, total: int) -> Iterator[Callable[[], None]]:
    if world.rank:
        yield lambda: None
        return
    done = iter(range(1, total + 1))
    with Progress("measuring", total, terminal=False, output=sys.stderr) as progress:
        yield lambda: progress.update(next(done))
