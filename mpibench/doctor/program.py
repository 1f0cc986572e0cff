"""One rank's whole job under `mpibench doctor`. It goes on after a failure wherever it can."""

import dataclasses
import importlib
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from mpibench.backends.selection import configure_environment, load_backend, resolve_sync, why_no_horovod
from mpibench.comm.carrier import Carrier, HostCarrier
from mpibench.comm.timing import time_collective
from mpibench.data.catalogue import SOURCES, open_dataset
from mpibench.doctor import builds
from mpibench.doctor.finding import Finding, failure_of, show
from mpibench.errors import BadInput, MpibenchError
from mpibench.hardware.cores import format_cpu_list
from mpibench.hardware.gpus import Gpu, compute_capability, driver_cuda_version
from mpibench.rank.placing.link import find_link
from mpibench.rank.placing.placement import Placement, choose_device, place
from mpibench.rank.preparation import Preparation
from mpibench.rank.saving.checks import network_flags
from mpibench.rank.tuning import tune_for_run
from mpibench.rank.world import Shared, World, mpi_library
from mpibench.results.destination import check_folder
from mpibench.settings import Settings
from mpibench.wording import bandwidth, count
from mpibench.workload.model_file import load_model_file

_MESSAGE_BYTES = 2**22


def run(
    settings: Settings, preparation: Preparation, world: World, alone: Sequence[Finding], as_json: bool
) -> int:
    examination = _Examination(settings, preparation, world)
    findings = examination.findings
    nodes = world.comm.allreduce(world.node.rank == 0)
    size = f"{count(world.size, 'rank')} on {count(int(nodes), 'node')}"
    findings += [Finding("mpi", "ok", f"{mpi_library()}; {size}"), *alone]
    examination.examine()
    with world.together():
        if world.rank == 0:
            show(findings, as_json)
            if error := failure_of(findings):
                raise error
    return 0


@dataclasses.dataclass
class _Examination:
    """Its methods are collective, and all ranks hear of every failure."""

    settings: Settings
    preparation: Preparation
    world: World
    findings: list[Finding] = dataclasses.field(default_factory=list)

    def examine(self) -> None:
        settings, world, gpus = self.settings, self.world, self.preparation.gpus
        placement = backend = None
        with self._failing_as("binding", "srun --cpus-per-task=8 --gpus-per-task=1 mpibench doctor"):
            placement = place(settings, gpus, world)
            self._ask("binding", "", lambda: _binding(placement, world))
        configure_environment(settings)
        if self._ask("framework", f"pip install --force-reinstall {settings.framework}", self._framework):
            backend = load_backend(settings.framework)
        sound = self._ask("horovod", builds.REBUILD, lambda: self._horovod(imports=bool(backend)))
        on_gpus = bool(backend) and self._ask("gpu", "nvidia-smi", lambda: self._gpus(backend))
        self._ask("data", self._data_fix(), self._data)
        self._ask("output", 'mpibench doctor --output "$HOME/results"', self._output)

        self.preparation.watch.stage("checking an allreduce")
        fix = "mpibench comm --pairwise" if world.size > 1 else builds.REBUILD
        with self._failing_as("allreduce", "srun --gpus-per-task=1 mpibench doctor" if gpus else fix):
            self._allreduce(HostCarrier(world.comm), "mpi")
            if placement and backend and sound and on_gpus:
                device = choose_device(settings, gpus, placement, bool(gpus) and backend.has_cuda(), world)
                self._through_exchange(placement, device.gpu)

    def _ask(self, check: str, fix: str, look: Callable[[], Finding | None]) -> bool:
        """Each rank looks for itself, and the worst finding stands for all. Returns whether none failed."""
        try:
            own = look()
        except Exception as error:  # a broken installation raises anything
            cause = str(error) if isinstance(error, MpibenchError) else f"{type(error).__name__}: {error}"
            own = Finding(check, "failed", cause.strip().partition("\n")[0], fix)
        everyone = enumerate(self.world.comm.allgather((self.world.host, own)))
        answers = [(rank, host, finding) for rank, (host, finding) in everyone if finding]
        if not answers:
            return True
        rank, host, worst = min(answers, key=lambda each: ("failed", "warning", "ok").index(each[2].status))
        where = f"rank {rank} on {host}: " if worst.status != "ok" and self.world.size > 1 else ""
        self.findings.append(worst._replace(detail=where + worst.detail))
        return bool(worst.status != "failed")

    @contextmanager
    def _failing_as(self, check: str, fix: str) -> Iterator[None]:
        try:
            yield
        except Shared as shared:
            self.findings.append(Finding(check, "failed", str(shared.error), fix))

    def _framework(self) -> Finding:
        versions = load_backend(self.settings.framework).versions()
        return Finding(
            "framework", "ok", ", ".join(f"{name} {version}" for name, version in versions.items())
        )

    def _horovod(self, imports: bool) -> Finding | None:
        if self.settings.sync not in ("auto", "horovod"):
            return None
        finding = builds.judge_horovod(builds.horovod_built_for(), builds.installed_frameworks())
        if finding.status == "failed" or not imports:
            return finding
        if obstacle := why_no_horovod(self.settings.framework, bool(self.preparation.gpus)):
            resolve_sync(self.settings.sync, obstacle)
            return Finding("horovod", "warning", f"{obstacle}, so --sync auto will mean mpi", builds.REBUILD)
        if (
            len(loaded := builds.loaded_mpi_libraries(Path("/proc/self/maps").read_text(errors="replace")))
            > 1
        ):
            raise BadInput(f"it was built with another MPI than mpi4py loads: {' and '.join(loaded)}")
        return finding

    def _gpus(self, backend: ModuleType | None) -> Finding:
        assert backend is not None
        findings = [
            builds.judge_gpu(
                self.settings.framework,
                backend.cuda_build(),
                driver_cuda_version(),
                gpu.name,
                compute_capability(gpu),
            )
            for gpu in self.preparation.gpus
        ]
        none = Finding("gpu", "ok", "none is visible here, so training would be on CPUs")
        return min(findings, key=lambda finding: finding.status == "ok", default=none)

    def _data(self) -> Finding | None:
        if self.world.node.rank:
            return None
        settings, model = self.settings, load_model_file(self.settings.model)
        dataset = open_dataset(
            settings.dataset, settings.data_dir, model.workload(settings.size).task, settings.seed
        )
        detail = (
            f"{len(dataset.train):,} training samples for {model.name}: {dataset.location or 'synthetic'}"
        )
        return Finding("data", "warning" if dataset.warning else "ok", dataset.warning or detail)

    def _data_fix(self) -> str:
        name, folder = self.settings.dataset, self.settings.data_dir
        if name not in SOURCES or not SOURCES[name].url:
            return "mpibench data list"
        return shlex.join(["mpibench", "data", "fetch", name, *(["--data-dir", folder] if folder else [])])

    def _output(self) -> Finding | None:
        """Tries the nearest folder that exists, so as to leave nothing behind."""
        if self.world.rank:
            return None
        path = Path(self.settings.output).expanduser().absolute()
        check_folder(next(each for each in (path, *path.parents) if os.path.lexists(each)))
        return Finding("output", "ok", f"{path} can be written")

    def _through_exchange(self, placement: Placement, gpu: Gpu | None) -> None:
        settings, world, threads = self.settings, self.world, placement.cores.threads
        obstacle = (
            world.comm.allreduce(bool(why_no_horovod(settings.framework, bool(gpu))), max)
            if settings.sync == "auto"
            else False
        )
        sync = resolve_sync(settings.sync, "it is missing" if obstacle else None)
        if sync != "horovod" and (
            settings.framework != "torch" or sync == "none" or (sync == "mpi" and not gpu)
        ):
            return
        link = find_link(world, settings.interface, needs_sockets=sync == "ddp", on_gpu=bool(gpu))
        tune_for_run(settings, self.preparation.tuning, world, threads, link, sync=sync)
        module = importlib.import_module(f"mpibench.backends.{settings.framework}.collectives")
        carrier = module.make_carrier(sync, world, link.interface, gpu, threads)
        self._allreduce(carrier, f"{sync} on {'GPUs' if gpu else 'CPUs'}")
        for warning in network_flags(link.describe(carrier.library, world)).values():
            self.findings.append(
                Finding("network", "warning", warning, "ibv_devinfo; export NCCL_DEBUG=INFO")
            )

    def _allreduce(self, carrier: Carrier, name: str) -> None:
        timing = time_collective(carrier, self.world.comm, "allreduce", _MESSAGE_BYTES)
        if not timing.correct:
            self.findings.append(
                Finding("allreduce", "failed", f"{name} gave wrong sums", "mpibench comm --pairwise")
            )
            return
        speed = (
            f", {bandwidth(timing.bytes / timing.seconds)} at 4 MiB"
            if self.world.size > 1
            else " on one rank"
        )
        self.findings.append(Finding("allreduce", "ok", f"{name} gives the right sums{speed}"))


def _binding(placement: Placement, world: World) -> Finding:
    cpus, threads = placement.cores.cpus, placement.cores.threads
    under_slurm = "SLURM_STEP_ID" in os.environ and "OMPI_COMM_WORLD_SIZE" not in os.environ
    fix = "srun --cpus-per-task=8 ..." if under_slurm else "mpirun --bind-to none ..."
    for flag, warning in placement.flags.items():
        crowded = flag == "oversubscribed_cores" and not under_slurm
        return Finding(
            "binding", "warning", warning, f"mpirun -n {len(cpus)} ... --threads 1" if crowded else fix
        )
    if len(cpus) == 1 and (os.cpu_count() or 1) >= 2 * world.node.size:
        return Finding("binding", "warning", f"it is bound to 1 of the node's {os.cpu_count()} CPUs", fix)
    return Finding("binding", "ok", f"rank 0 has {count(threads, 'thread')} on CPUs {format_cpu_list(cpus)}")
