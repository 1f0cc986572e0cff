"""Watches a user's own PyTorch training from outside."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from mpibench.backends.torch.backend import BACKEND
from mpibench.backends.torch.collective_hooks import log_collectives
from mpibench.backends.torch.devices import module_of
from mpibench.backends.torch.ready_times import ReadyTimes
from mpibench.backends.torch.watching.counting import read_products
from mpibench.backends.torch.watching.loaders import watch_loaders
from mpibench.backends.torch.watching.passes import Passes, compiles_backward
from mpibench.backends.torch.watching.peak_memory import PeakAfterSearch
from mpibench.backends.torch.watching.probe import GradientProbe
from mpibench.backends.torch.watching.updates import Updates
from mpibench.backends.torch.watching.waits import Waits
from mpibench.backends.torch.watching.weights import Weights
from mpibench.backends.torch.watching.wrapping import Wrappers
from mpibench.backends.watcher import Holdings, ProbedStep, Training, Watcher
from mpibench.errors import BadInput
from mpibench.hardware.accelerators.vendor import Gpu
from mpibench.runtime.timeline.timeline import Timeline

_STEPS_SEARCHED = 100  # for the frozen networks that they call


class TorchWatcher(Wrappers):
    def __init__(self) -> None:
        super().__init__()
        self._waits = Waits(self)
        self._passes = Passes(self, self._waits.watch_gpu)
        self._updates = Updates(self, self._passes)
        watch_loaders(self, self._note_batch)
        self._latest: Timeline | None = None
        self._group: tuple[int, str | None] = (1, None)  # the script may have destroyed it by the end
        self._networks: list[torch.nn.Module] = []  # and have let go of these
        self._probed: list[Tensor] | None = None
        self._probe_needs_sums = False
        self._ready_times: dict[str, list[float]] = {}
        self._peak: PeakAfterSearch | None = None

    def watch(self, timeline: Timeline) -> None:
        if timeline is not self._latest:
            self._updates.begin_anew()
            self._passes.begin_anew()
            self._networks, self._ready_times, self._peak = [], {}, None
            log_collectives(timeline.logger.book)
        if timeline.gpu:
            self._waits.watch_gpu()
        self.timeline = self._latest = timeline

    def training(self) -> Training | None:
        if not (self._latest and self._updates.optimizers):
            return None
        gpu = self._latest.gpu
        if distributed.is_available() and distributed.is_initialized():
            self._group = distributed.get_world_size(), gpu.vendor.collective_library if gpu else "gloo"
        weights = self._weights()
        sync = self._sync(weights)
        horovod: Any = sys.modules.get("horovod.torch")
        if (
            horovod
            and sync in ("horovod", None)
            and horovod.is_initialized()
            and horovod.size() >= self._group[0]
        ):
            self._group = (
                horovod.size(),
                gpu.vendor.collective_library if gpu and horovod.nccl_built() else "mpi",
            )
        return Training(
            "torch",
            BACKEND.thread_count(),
            sync,
            self._group[1] if sync else None,
            self._group[0],
            gradient_bytes=weights.gradient_bytes(),
            optimizer_bytes_per_parameter=weights.optimizer_bytes_per_parameter(),
            ready_times=self._ready_times,
            skipped_steps=self._updates.skipped,
            peak_device_bytes=self._peak_bytes(gpu) if gpu else None,
            device_memory_bytes=BACKEND.device_memory_bytes(gpu) if gpu else None,
            versions=BACKEND.versions(),
        )

    def holdings(self) -> Holdings:
        if self._latest and self._latest.profile:
            read_products(self._latest.profile)
        return Holdings(self._passes.samples.read(), self._weights().read(self._passes.weight_samples or {}))

    def padding(self) -> tuple[int, int]:
        return self._passes.padding.count()

    def end_warmup(self) -> None:
        gpu = self.timeline.gpu if self.timeline else None
        if gpu and gpu.vendor.torch_device == "cuda" and torch.backends.cudnn.benchmark:
            self._peak = PeakAfterSearch(gpu.index)

    def time_gradients(self, more: bool) -> None:
        if timing := self._passes.timing:
            timing.end_step()
            if not more:
                self._ready_times, self._passes.timing = timing.finish(), None
        elif more and self.timeline and not compiles_backward():
            weights = self._weights()
            if not weights.are_gathered:
                self._passes.timing = ReadyTimes(weights.replicated(), self.timeline.gpu)

    def probe_gradients(self) -> None:
        if self._probed is None:
            sync = self._sync(weights := self._weights())
            if sync in ("fsdp", "horovod") or (sync != "ddp" and self._group[0] > 1):
                raise BadInput(
                    "--noise-scale needs a script that averages its gradients with DistributedDataParallel."
                )
            if len(self._updates.optimizers) > 1 and len(self._passes.trained) > 1:
                raise BadInput(
                    "--noise-scale needs one loss, and the script trains several networks in turn."
                )
            self._probed = weights.replicated()
        self._passes.probe = GradientProbe(self._probed, self._probe_needs_sums)

    def squared_gradient_norms(self) -> ProbedStep:
        probe, self._passes.probe = self._passes.probe, None
        assert probe is not None
        self._probe_needs_sums = probe.needs_sums
        return probe.finish()

    def replicated_weights(self) -> Iterable[np.ndarray] | None:
        weights = self._weights()
        return weights.replicated_bytes() if weights.agree_after_update else None

    def leave_exchange(self) -> None:
        """Shuts down as the script's own exit would. Horovod holds Python's lock while it waits."""
        if (horovod := sys.modules.get("horovod.torch")) and horovod.is_initialized():
            horovod.shutdown()

    def _peak_bytes(self, gpu: Gpu) -> int:
        return self._peak.peak_bytes() if self._peak else int(module_of(gpu).max_memory_allocated(gpu.index))

    def _note_batch(self, batch: Any) -> None:
        if self._passes.samples.is_open:
            self._passes.samples.note_batch(batch)

    def _weights(self) -> Weights:
        """Returns the weights of every network that runs in the steps, trained or not."""
        passes, steps = self._passes, self._latest.work[:_STEPS_SEARCHED] if self._latest else []
        called = {each.network for step in steps for each in step.calls if not each.is_doubtful}
        frozen = (network for key, network in passes.frozen.items() if key in called)
        alive = [*passes.trained.values(), *self._waits.replicas.values(), *frozen]
        self._networks = list({id(each): each for each in (*self._networks, *alive)}.values())
        return Weights(self._networks, self._updates.optimizers.values(), self._group[0])

    def _sync(self, weights: Weights) -> str | None:
        if weights.uses_fsdp:
            return "fsdp"
        if weights.replicas:
            return "ddp"
        used = self._latest.libraries() if self._latest else set()
        return next((name for name in ("horovod", "distributed") if name in used), None)


WATCHER: Watcher = TorchWatcher()
