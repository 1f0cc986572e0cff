"""One training step in PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpibench.backends import Setup, Shards, exchange_class
from mpibench.backends.torch import gradient_norms, trial
from mpibench.backends.torch.blocks import checkpoint_activations, find_blocks
from mpibench.backends.torch.devices import LOW_PRECISION, device_of, module_of
from mpibench.backends.torch.event_stopwatch import gpu_stopwatch
from mpibench.backends.torch.exchanges import Exchange, Loss
from mpibench.backends.torch.modules import SparseDense
from mpibench.backends.torch.network import trainable
from mpibench.backends.torch.objectives import network_input, objectives
from mpibench.backends.torch.optimizer import make_optimizer
from mpibench.backends.torch.ready_times import ReadyTimes
from mpibench.backends.torch.recurrent import keep_recurrent_layers_in_fp32
from mpibench.backends.torch.state import TensorShards, as_array, as_bytes, local_part, set_bytes
from mpibench.backends.torch.uploads import Upload, Uploader
from mpibench.backends.torch.warmup_log import logging_step, steps_to_log
from mpibench.config.registry import EXCHANGES, HOST_EXCHANGE
from mpibench.errors import BadInput
from mpibench.runtime.stopwatch import DATA, SYNC, UPDATE, Stopwatch
from mpibench.runtime.timeline.logged_step import LoggedStep
from mpibench.workload.tasks import Batch
from mpibench.workload.tree import Node

_SCALER_KEYS = ("scale", "_growth_tracker")


@dataclass(frozen=True)
class _Update:
    exchange: Exchange
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler


class TorchTrainer:
    def __init__(self, setup: Setup) -> None:
        self._setup, settings = setup, setup.settings
        self._device = device_of(setup.gpu)
        self._gpu_module: Any = module_of(setup.gpu) if setup.gpu else None
        self._layout = torch.channels_last if setup.tuning["channels_last"] else torch.contiguous_format
        self.stopwatch = gpu_stopwatch(setup.gpu) if setup.gpu else Stopwatch()
        self._uploader = Uploader(setup.gpu) if setup.gpu else None

        torch.manual_seed(settings.seed)  # so that a native network starts the same on every rank
        self.warnings: dict[str, str] = {}
        self.networks = nn.ModuleList(exchange_class(setup).build(setup, self.warnings))
        self._sharded = EXCHANGES[setup.sync].shards
        if settings.activation_checkpointing:
            for network in self.networks:
                checkpoint_activations(network)
        torch.manual_seed(settings.seed + 2**32 * setup.world.rank)  # but draws its own dropout masks
        self.metadata: dict[str, str | float] = {"sparse_gradients": _densify(self.networks)}
        if (
            setup.gpu
            and settings.effective_precision == "bf16"
            and keep_recurrent_layers_in_fp32(self.networks)
        ):
            self.metadata["recurrent_precision"] = "fp32"
        self._objectives = objectives(setup.workload.task, list(self.networks))
        self._arrivals: dict[nn.Module, tuple[list[int], bool]] = {}
        self._steps = 0
        self._steps_to_log = steps_to_log(setup)
        self.logged_steps: list[LoggedStep] = []
        self._timing: ReadyTimes | None = None
        self.ready_times: dict[str, list[float]] = {}
        self.library: str | None = None
        self.flops_per_sample: float | None = None
        self.shards: Shards | None = None
        self._native = not all(isinstance(network, Node) for network in setup.workload.networks())
        self.parameters = 0 if self._native else self._count_parameters()

    def validate(self, batch: Batch) -> None:
        with _without_kernel_search(), ExitStack() as checks:
            shapes = self._setup.workload.task.shapes if self._native else ()
            for network, (_, shape) in zip(self.networks, shapes, strict=False):
                trial.keep_prediction(network, self.warnings)
                checks.enter_context(trial.checking_output(network, shape))
            if self._native:
                self.predict(batch)  # which builds lazy layers
            with trial.leaving_no_trace(self.networks, self._gpu_module):
                torch.manual_seed(self._setup.settings.seed)  # all ranks take the same course
                with trial.counting_flops(self.networks) as counted:
                    for network, loss in self._objectives.losses:
                        self._try_training(network, loss, batch)
        self.parameters = self._count_parameters()
        self.flops_per_sample = counted.flops / len(batch[-1]) if counted.flops > 0 else None

    def _try_training(self, network: nn.Module, loss_of: Callable[..., Tensor], batch: Batch) -> None:
        with self._autocast():
            loss = loss_of(*self._on_device(self.upload(batch)))
        trial.require_parameters(network)
        inputs = trainable(network) if len(self.networks) > 1 else None
        if self._sharded:
            loss.backward(inputs=inputs)
            return
        counts = trial.arrivals(network, lambda: loss.backward(inputs=inputs) if loss.requires_grad else None)
        if 0 in counts.values():
            self.metadata["unused_parameters"] = True
        name, times = counts.most_common(1)[0]
        places = {parameter: n for n, parameter in enumerate(trainable(network))}
        self._arrivals[network] = [places[network.get_parameter(each)] for each in counts], times > 1
        if times > 1 and self._setup.sync not in (HOST_EXCHANGE, "none"):
            raise BadInput(
                f"the parameter {name} gets {times} gradients in one backward pass, because reentrant "
                f"checkpoints share it. {self._setup.sync} would send the first one too early. Pass "
                "use_reentrant=False to checkpoint(), or use --sync mpi."
            )

    def _count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in trainable(self.networks))

    def connect(self) -> None:
        setup = self._setup
        # Or each step would reorder the weights. FSDP takes only contiguous ones.
        if setup.gpu and setup.tuning["channels_last"] and not self._sharded:
            self.networks.to(memory_format=self._layout)  # type: ignore[call-overload]
        self._updates = [self._update(exchange_class(setup), *pair) for pair in self._objectives.losses]
        self.library = self._updates[0].exchange.library
        self.metadata["staged_through_host"] = self._updates[0].exchange.staged
        self.metadata |= self._updates[0].exchange.metadata
        self.shards = TensorShards(self._trained_tensors()) if self._sharded else None

    def upload(self, batch: Batch) -> Batch | Upload:
        return self._uploader(batch) if self._uploader else batch

    def step(self, batches: Sequence[Batch | Upload], learning_rate: float) -> None:
        if self._steps in self._steps_to_log:
            with logging_step(self._setup, self.stopwatch, self.logged_steps):
                self._step(batches, learning_rate)
        else:
            self._step(batches, learning_rate)

    def _step(self, batches: Sequence[Batch | Upload], learning_rate: float) -> None:
        if self._gpu_module and self._steps == 1:
            # In the first step, the search for kernels took as much scratch space as it could get.
            self._gpu_module.reset_peak_memory_stats()
        passes = [self._on_device(batch) for batch in batches]
        self.stopwatch.lap(DATA)
        if self._timing:
            self._timing.begin_pass()
        losses = []
        for update in self._updates:
            update.optimizer.zero_grad()
            losses += update.exchange.backward(passes, update.scaler.scale)
            update.exchange.wait()
            self.stopwatch.lap(SYNC)
            self._apply(update, learning_rate)
            self.stopwatch.lap(UPDATE)
        self.stopwatch.end_step(losses[0] if len(losses) == 1 else torch.stack(losses).sum() / len(passes))
        self._steps += 1
        if self._steps <= self._setup.warmup_steps:
            self._time_gradients()

    def _time_gradients(self) -> None:
        """After a warm-up step. The first is left out, as it sets up much."""
        more = self._steps < self._setup.warmup_steps
        if self._timing:
            self._timing.end_step()
            if not more:
                self.ready_times, self._timing = self._timing.finish(), None
        elif more and len(self._updates) == 1 and not self._sharded:
            self._timing = ReadyTimes(self._updates[0].exchange.parameters, self._setup.gpu)

    def squared_gradient_norms(self, batches: Sequence[Batch]) -> tuple[float, float]:
        (update,), passes = self._updates, [self._on_device(self.upload(batch)) for batch in batches]
        exchange = update.exchange

        def backward(passes: Sequence[list[Tensor]]) -> None:
            update.optimizer.zero_grad()
            exchange.backward(passes, update.scaler.scale)
            exchange.wait()

        exchange.stopwatch = Stopwatch()
        with trial.leaving_no_trace(self.networks, self._gpu_module):
            if self._sharded:
                small, big = gradient_norms.of_shards(exchange.parameters, backward, passes)
            else:
                small, big = gradient_norms.of_replica(
                    exchange.parameters, backward, passes, exchange.divisor(len(passes))
                )
        exchange.stopwatch, scale = self.stopwatch, update.scaler.get_scale()
        return small / scale**2, big / scale**2

    def predict(self, batch: Batch) -> np.ndarray:
        self.networks.eval()
        with _without_kernel_search(), torch.no_grad(), self._autocast():
            predictions = self._objectives.predict(*self._on_device(self.upload(batch)))
        self.networks.train()
        if self._sharded:
            for network in self.networks:
                network.reshard()  # type: ignore[operator]
        return predictions.cpu().numpy()

    def weights(self) -> list[np.ndarray]:
        return [local_part(parameter).float().cpu().numpy() for parameter in trainable(self.networks)]

    def named_weights(self) -> Iterator[tuple[str, np.ndarray]]:
        whole = self.networks[0] if len(self.networks) == 1 else self.networks
        for name, tensor in whole.state_dict().items():
            if isinstance(tensor, Tensor):
                yield name, as_array(tensor)

    def shared_state(self) -> list[np.ndarray]:
        scales = [[each.scaler.state_dict().get(key, 0) for key in _SCALER_KEYS] for each in self._updates]
        return [np.array(scales, float), *map(as_bytes, self._shared_tensors())]

    def own_state(self) -> list[np.ndarray]:
        on_gpu = [self._gpu_module.get_rng_state()] if self._setup.gpu else []
        return list(map(as_bytes, [*self.networks.buffers(), torch.get_rng_state(), *on_gpu]))

    def restore(self, shared: list[np.ndarray], own: list[np.ndarray]) -> None:
        for update, (scale, good_steps) in zip(self._updates, shared[0].tolist(), strict=True):
            state = dict(zip(_SCALER_KEYS, (scale, int(good_steps)), strict=True))
            update.scaler.load_state_dict(update.scaler.state_dict() | state)
        buffers = list(self.networks.buffers())
        for tensor, array in zip([*self._shared_tensors(), *buffers], [*shared[1:], *own], strict=False):
            set_bytes(tensor, array)
        for module, array in zip((torch, self._gpu_module), own[len(buffers) :], strict=False):
            module.set_rng_state(torch.from_numpy(array))

    def _shared_tensors(self) -> list[Tensor]:
        return [] if self._sharded else self._trained_tensors()

    def _trained_tensors(self) -> list[Tensor]:
        states = (state for update in self._updates for state in update.optimizer.state.values())
        return [*self.networks.parameters(), *(tensor for state in states for tensor in state.values())]

    def peak_device_bytes(self) -> int | None:
        return self._gpu_module.max_memory_allocated() if self._setup.gpu else None

    def _update(self, kind: type[Exchange], network: nn.Module, loss: Callable[..., Tensor]) -> _Update:
        def at_precision(*batch: Tensor) -> Tensor:
            with self._autocast():
                return loss(*batch)

        recipe = self._setup.recipe  # in torch 2.13, fused SGD cannot take sharded weights
        fused = self._setup.tuning["fused_optimizer"] and not (self._sharded and recipe.optimizer == "sgd")
        function = at_precision if self._setup.settings.effective_precision in LOW_PRECISION else loss
        if self._setup.settings.compile and self._sharded:  # FSDP's hooks would break one graph at each block
            for block in find_blocks(network) or [network]:
                block.forward = torch.compile(block.forward)
        elif self._setup.settings.compile:
            function = torch.compile(function)
        module = Loss(network, function, may_skip_parameters=self._native, alone=len(self.networks) == 1)
        module.order, module.repeats_gradients = self._arrivals.get(network, ([], False))
        scaler = torch.amp.GradScaler(self._device.type, enabled=self._setup.settings.precision == "fp16")
        exchange = kind(self._setup, module, self.stopwatch)
        return _Update(exchange, make_optimizer(recipe, network, bool(fused), exchange.sum_shards), scaler)

    def _apply(self, update: _Update, learning_rate: float) -> None:
        # All of this follows the exchange, so every rank clips alike and skips the same overflowed steps.
        if self._setup.recipe.clip_norm:
            update.scaler.unscale_(update.optimizer)
            nn.utils.clip_grad_norm_(update.exchange.parameters, self._setup.recipe.clip_norm)
        update.optimizer.param_groups[0]["lr"] = learning_rate
        update.scaler.step(update.optimizer)
        update.scaler.update()

    def _autocast(self) -> torch.autocast:
        dtype = LOW_PRECISION.get(self._setup.settings.effective_precision)
        return torch.autocast(self._device.type, dtype, enabled=dtype is not None)

    def _on_device(self, batch: Batch | Upload) -> list[Tensor]:
        tensors = batch.claim() if isinstance(batch, Upload) else [torch.from_numpy(array) for array in batch]
        if shape := getattr(self._setup.workload.task, "shape", None):
            tensors[0] = network_input(tensors[0], shape, self._layout)
        return tensors


@contextmanager
def _without_kernel_search() -> Iterator[None]:
    """A search costs time and scratch space for each new shape, which only the training steps repay."""
    searches, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = searches


def _densify(networks: nn.Module) -> str:
    """Embeddings' gradients travel as dense tensors, which every exchange and optimizer can take."""
    lookups = [m for m in networks.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag | SparseDense)]
    for module in lookups:
        if not isinstance(module, SparseDense):
            module.sparse = False
    return "dense" if lookups else "none"
