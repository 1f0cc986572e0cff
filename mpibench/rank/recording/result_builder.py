"""Makes a result from what a recording has seen so far."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mpibench.backends.rehearsal import Rehearsal
from mpibench.backends.watcher import Holdings, Training, Watcher
from mpibench.hardware.accelerators import find_gpus
from mpibench.rank.placing.record import PlacementRecord, node_topology, record_placement
from mpibench.rank.placing.without_mpi import oversubscription
from mpibench.rank.recording.counts import (
    Counts,
    Model,
    Stated,
    count_own_samples,
    count_work,
    find_model,
    input_variation,
    layout_warnings,
)
from mpibench.rank.recording.layout import Clues
from mpibench.rank.recording.noise_probes import NoiseProbes
from mpibench.rank.recording.step_table import StepTable, step_table
from mpibench.rank.recording.whole_model import step_flops
from mpibench.rank.rehearsing.result import as_rehearsal, ranks_per_sample
from mpibench.rank.saving import provenance
from mpibench.rank.saving.checks import version_warnings
from mpibench.rank.saving.gathering import gather_run
from mpibench.rank.saving.step_log import gather_step_log
from mpibench.rank.training.loop import Evaluation
from mpibench.results.run import UNSEEN_LOSS, Run
from mpibench.results.step_log import StepLog
from mpibench.runtime.network import find_connection
from mpibench.runtime.stopwatch import LOSS, SYNC
from mpibench.runtime.timeline.timeline import Timeline
from mpibench.runtime.world import World

_MOST_COLLECTIVES = 2000  # kinds of them; an HDF5 attribute holds 64 KiB
_MUCH_PAUSED = 0.05  # of the window
_OF_THE_WINDOW = {"cpu_seconds", "involuntary_switches", "cpus_busy_seconds", "sibling_busy_seconds"}
_OF_THE_WINDOW |= {"gpu_utilisation", "gpu_power_watts", "gpu_energy_joules"}


class Counted(NamedTuple):
    """What a loop turned out to do, for its description."""

    training: Training | None
    batch_sizes: set[int]  # per pass, per rank and in all
    layout: set[int]  # the ranks, the nodes and the ranks per node
    learning_rates: set[float]
    is_final: bool


@dataclass(frozen=True)
class Request:
    is_script: bool  # otherwise a Recorder's loop
    output: str
    warmup_steps: int
    # Fields of the Run: model, framework, sync and command, and any of its groups.
    describe: Callable[[Counted], dict[str, Any]]
    batch_size: int | None = None  # per rank, as the user stated it
    insists_on_batch_size: bool = True
    snapshot_seconds: float | None = None
    link: str | None = None
    topology: str | None = None
    noise_scale: bool = False

    @property
    def stated(self) -> Stated:
        return Stated(self.batch_size, self.insists_on_batch_size, self.is_script)


class ResultBuilder:
    def __init__(self, request: Request, timeline: Timeline) -> None:
        self._request, self._timeline = request, timeline
        self.training: Training | None = None
        self.watcher: Watcher | None = None
        self.rehearsal: Rehearsal | None = None
        self.row: dict[str, Any] = {}  # of /ranks
        self.warnings: dict[str, str] = {}
        self.evaluations: list[Evaluation] = []
        self.probes = NoiseProbes()
        self.padding = 0, 0  # among the tokens that were looked at, and their number
        self.is_stopped = False  # and the device has finished
        self._seen: tuple[Holdings, Clues] | None = None
        self._model: Model | None = None
        self._placement: PlacementRecord | None = None
        self._started = provenance.started()

    def startup_seconds(self) -> float:
        """Once the first step has ended: the time before it."""
        return provenance.process_seconds() - float(self._timeline.stopwatch.finished()[:, 0].sum())

    def look_at_holdings(self) -> None:
        """Must be called in the thread that trains. The first call waits for the GPU."""
        if not self._seen:
            holdings = self.watcher.holdings() if self.watcher else Holdings()
            self._seen = holdings, Clues.of(holdings, self._timeline.logger.usual_traffic)

    def require_samples(self, ranks: int, steps: int) -> None:
        """Refuses a loop whose samples cannot be counted, unless another rank may count them."""
        if not any(
            name in ("send", "recv") for step in self._timeline.logger.traffic for name, _ in step.calls
        ):
            count_own_samples(self._timeline.work[:steps], ranks, self._request.stated)

    def place(self, world: World, threads: int) -> PlacementRecord:
        """Collective, the first time. By then, the loop has chosen its GPU and its threads."""
        if not self._placement:
            gpu, threads = self._timeline.gpu, threads or len(os.sched_getaffinity(0))
            topology = node_topology(world, gpu.vendor if gpu else None, self._request.topology)
            visible = find_gpus("gpu").gpus if gpu else ()
            self._placement = record_placement(world, topology, gpu, visible, threads, self._request.link)
            self.warnings |= oversubscription(world.node.allgather(self._placement.row))
        return self._placement

    def gather(self, world: World, status: str, warnings: Mapping[str, str]) -> Run | None:
        """Collective. None on all ranks but 0, and if there is no step."""
        timeline, request, training = self._timeline, self._request, self.training
        times = timeline.stopwatch.finished()
        if not (steps := world.comm.allreduce(len(times), min)):
            return None
        work, model = timeline.work[:steps], self._find_model(world, steps)
        counts = count_work(world, model.layout, work, request.stated)
        placement = self.place(world, training.threads if training else 0)
        sees_exchange = world.size == 1 or SYNC in timeline.lapped or bool(training and training.sync)
        table = step_table(
            world, times[:steps], work, [] if sees_exchange or timeline.libraries() else [SYNC]
        )
        norms = self.probes.gather(world, counts.samples) if request.noise_scale else None
        warmup = np.arange(steps) < request.warmup_steps
        warmup[[step for step in self.probes.steps if step < steps]] = True

        fields = self._described(world, counts, status)
        fields["workload"] = self._workload(world, model, counts, table, warmup) | fields.get("workload", {})
        fields["parameters"] = model.parameters or fields.get("parameters", 0)
        place = model.layout.places[world.rank]
        row = placement.row | self._row(status, steps)
        row |= {"data_rank": place.data_rank, "stage": place.stage, "model_part": place.model_part}
        # The meters ran on in pauses and probes.
        if norms or table.paused[~warmup].sum() > _MUCH_PAUSED * table.times[~warmup, 0].sum():
            row = {name: value for name, value in row.items() if name not in _OF_THE_WINDOW}
        library = world.comm.bcast(training and training.library)
        # Reading the connections would be a third of a snapshot's cost.
        exchange = self._exchange(world, library) if library and status != "running" else {}
        rates = timeline.learning_rates[:steps]
        run = gather_run(
            world,
            table=table.times,
            rank=row,
            status=status,
            started=self._started,
            warmup=warmup,
            learning_rates=rates,
            evaluations=[each for each in self.evaluations if each.end_step <= steps],
            warnings=self._warnings(model, counts)
            | version_warnings(fields["software"], world)
            | dict(warnings),
            counted=_step_columns(world, timeline, counts, table),
            global_batch_size=counts.shape.global_batch_size,
            learning_rate=float(np.fmax.reduce(rates)),
            exchange=exchange,
            topology=placement.topology,
            gradient_norms=norms,
            log=self._step_log(world, warmup, table) if world.comm.allreduce(self.is_stopped, min) else None,
            **fields,
        )
        if not (run and self.rehearsal):
            return run
        holdings, rehearsal = self._seen[0] if self._seen else Holdings(), self.rehearsal
        sharing = ranks_per_sample(
            rehearsal.ranks, rehearsal.replicas, holdings, timeline.logger.usual_traffic
        )
        return as_rehearsal(run, run.global_batch_size, sharing)

    def _find_model(self, world: World, steps: int) -> Model:
        """Collective. A snapshot may come before all ranks have looked at what they hold."""
        if self._model:
            return self._model
        seen, timeline = self._seen, self._timeline
        holdings, clues = seen or (Holdings(), Clues())
        model = find_model(
            world, clues, holdings, timeline.profile, timeline.work[:steps], self._request.stated
        )
        if world.comm.allreduce(seen is not None, min):
            self._model = model
        return model

    def _described(self, world: World, counts: Counts, status: str) -> dict[str, Any]:
        timeline, training, shape, steps = self._timeline, self.training, counts.shape, len(counts.samples)
        per_pass = shape.batch_size // max(1, timeline.work[steps - 1].passes)
        sizes = {shape.global_batch_size, shape.batch_size, per_pass}
        layout = {world.size, world.node.size, world.size // world.node.size}
        rates = set(timeline.learning_rates[:steps])
        fields = self._request.describe(Counted(training, sizes, layout, rates, status != "running"))
        fields["settings"] |= {"warmup_steps": self._request.warmup_steps, "batch_size": shape.batch_size}
        fields["settings"]["device"] = timeline.gpu.vendor.device if timeline.gpu else "cpu"
        device = {"device_memory_bytes": training and training.device_memory_bytes}
        return fields | {"hardware": fields.get("hardware", {}) | device}

    def _row(self, status: str, steps: int) -> dict[str, Any]:
        row, training = dict(self.row), self.training
        if status == "complete":
            row["host_bound"] = self._timeline.stopwatch.host_bound(steps - self._request.warmup_steps)
        return row | {"peak_device_bytes": float((training and training.peak_device_bytes) or math.nan)}

    def _warnings(self, model: Model, counts: Counts) -> dict[str, str]:
        warnings = self.warnings | layout_warnings(model.layout)
        if counts.doubt:
            exact = "pass --batch-size" if self._request.is_script else "pass samples= to step()"
            warnings["sample_count"] = f"{counts.doubt}; if that is wrong, {exact}"
        return warnings

    def _exchange(self, world: World, library: str) -> dict[str, Any]:
        connection, gpu = find_connection(world, None, "own", None), self._timeline.gpu
        return replace(connection, gpu_library=gpu.vendor.collective_library if gpu else None).describe(
            library, world
        )

    def _step_log(self, world: World, warmup: np.ndarray, table: StepTable) -> StepLog | None:
        """Collective."""
        timeline = self._timeline
        kinds = world.comm.allreduce(np.array(timeline.wait_counts[: len(warmup)]))
        # The first steps set up much, and the next one has its FLOPs counted.
        disturbed = (table.paused > 0) | (warmup & (np.arange(len(warmup)) <= 2))
        return gather_step_log(world, timeline.logger.steps, timeline.stopwatch, warmup, kinds, disturbed)

    def _workload(
        self, world: World, model: Model, counts: Counts, table: StepTable, warmup: np.ndarray
    ) -> dict[str, Any]:
        """Collective. Also makes the table's loss that of the ranks that have one, such as a last stage."""
        timeline, training, profile = self._timeline, self.training, self._timeline.profile
        work, saw_loss = timeline.work[: len(warmup)], timeline.saw_loss
        counted = warmup if warmup.all() else ~warmup
        own_flops = step_flops(profile, work, table.has_rollouts)[counted].sum()
        flops, with_loss, padding, tokens = world.comm.allreduce(
            np.array([own_flops, saw_loss, *self.padding])
        )
        if 0 < with_loss < world.size:
            table.times[:, LOSS] = table.times[:, LOSS] * world.size / with_loss if saw_loss else 0

        found: dict[str, Any] = {"loop": "script" if self._request.is_script else "recorder"}
        found |= {"loss": None if with_loss else UNSEEN_LOSS, **input_variation(work)}
        found["passes"] = work[-1].passes or None
        if tokens and counts.tokens.any():
            found["padding_share"] = padding / tokens
        if profile and profile.precisions and flops > 0 and (samples := counts.samples[counted].sum()):
            found["flops_per_sample"] = float(f"{flops * model.distinct_share / samples:.12g}")
            found["flops_source"], found["precision"] = "counted", profile.precisions.most_common(1)[0][0]
        if training:
            found |= {"trained_parameters": model.trained_parameters, "skipped_steps": training.skipped_steps}
            found |= {"gradient_bytes": self._gradient_bytes(training, model), **training.ready_times}
            if training.optimizer_bytes_per_parameter is not None:
                found["optimizer_bytes"] = training.optimizer_bytes_per_parameter * model.trained_parameters
        if traffic := timeline.logger.usual_traffic:
            calls = list(max(reversed(traffic), key=lambda step: step.calls.total()).calls.items())
            if calls := calls[:_MOST_COLLECTIVES]:
                found["collectives"] = [name for (name, _), _ in calls]
                found["collective_bytes"] = [size for (_, size), _ in calls]
                found["collective_calls"] = [number for _, number in calls]
        return found

    def _gradient_bytes(self, training: Training, model: Model) -> int:
        """Where the model is split, a rank exchanges the gradients of only some of its weights."""
        if not model.layout.splits_model or training.sync in ("ddp", "fsdp"):
            return training.gradient_bytes
        if model.layout.data_ranks == 1:
            return 0
        reduced = max((step.gradient_bytes for step in self._timeline.logger.usual_traffic), default=0)
        return min(training.gradient_bytes, reduced)


def _step_columns(
    world: World, timeline: Timeline, counts: Counts, table: StepTable
) -> dict[str, np.ndarray]:
    """Collective. A column for each rank is stored only if it says something."""
    steps = len(counts.samples)
    columns = {"samples": counts.samples, "paused": table.paused, "checkpoints": table.checkpoints}
    elements = [
        sum(each.elements for each in step.calls if each.is_trained) for step in timeline.work[:steps]
    ]
    own = [timeline.wait_counts[:steps], counts.own_tokens, elements]
    own += [timeline.garbage.seconds[:steps], table.own_code]
    gathered = world.comm.gather(np.array(own, np.float32))
    if not gathered:
        return columns
    waits, tokens, inputs, garbage, own_code = np.stack(gathered, axis=1)
    columns["waits"] = waits.sum(axis=0, dtype=np.int64)
    if counts.tokens.any():
        columns |= {"tokens": counts.tokens, "rank_tokens": tokens.astype(np.int32)}
    if np.ptp(inputs):
        columns["rank_elements"] = inputs
    if garbage.any():
        columns["garbage_collection"] = garbage
    if own_code.any():
        columns["own_code"] = own_code
    return columns
