"""One training step in TensorFlow."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mpibench.backends import Setup, Shards, check_output_shape, exchange_class
from mpibench.backends.tensorflow.deferred_stopwatch import gpu_stopwatch
from mpibench.backends.tensorflow.network import Network, build
from mpibench.backends.tensorflow.objectives import example_inputs, objectives, prepare
from mpibench.backends.tensorflow.optimizer import Updater
from mpibench.errors import BadInput
from mpibench.runtime.stopwatch import COMPUTE, DATA, SYNC, UPDATE, Stopwatch
from mpibench.runtime.timeline.logged_step import LoggedStep
from mpibench.workload import layers
from mpibench.workload.tasks import Batch
from mpibench.workload.tree import Node


@dataclass(frozen=True)
class _Update:
    gradients: Callable[..., tuple[tf.Tensor, list[tf.Tensor]]]  # of one pass, with its loss
    updater: Updater


class TensorFlowTrainer:
    flops_per_sample: float | None = None
    shards: Shards | None = None

    def __init__(self, setup: Setup) -> None:
        self._setup, settings, self._task = setup, setup.settings, setup.workload.task
        if settings.compile and self._task.data == "sparse":
            raise BadInput("XLA cannot compile a network with sparse input. Leave --compile out.")
        self.stopwatch = gpu_stopwatch(setup.gpu) if setup.gpu else Stopwatch()

        keras.utils.set_random_seed((settings.seed + 7919 * setup.world.rank) % 2**32)  # own dropout masks
        described = zip(setup.workload.networks(), example_inputs(self._task), strict=True)
        self.warnings: dict[str, str] = {}
        self.networks = [
            build(
                *pair,
                settings.seed,
                index,
                on_gpu=bool(setup.gpu),
                compiled=settings.compile,
                warnings=self.warnings,
            )
            for index, pair in enumerate(described)
        ]
        self._variables = [variable for network in self.networks for variable in network.variables]
        self.parameters = sum(variable.shape.num_elements() for variable in self._variables)
        self._objectives = objectives(self._task, self.networks)
        self._exchange = exchange_class(setup)(setup)
        self._divisor = settings.accumulate * (setup.world.size if self._exchange.sums else 1)  # of each loss
        self._updates = [self._update(*pair) for pair in self._objectives.losses]

        self.library: str | None = self._exchange.library
        self.ready_times: dict[str, list[float]] = {}  # stamps in the graph would change its order
        self.logged_steps: list[LoggedStep] = []  # its collectives are inside the graph
        self.metadata: dict[str, str | float] = {
            "sparse_gradients": "dense" if self._has_sparse_layer() else "none",
            "staged_through_host": bool(
                setup.gpu and self.library not in (None, setup.gpu.vendor.collective_library)
            ),
        }
        self._steps = 0
        self._graph: Callable[..., Any] | None = None
        self._norms_graph: Callable[..., Any] | None = None
        self._predict = tf.function(
            lambda batch: self._objectives.predict(*prepare(self._task, batch)), autograph=False
        )

    def validate(self, batch: Batch) -> None:
        described = self._setup.workload.networks()
        for given, network, example, (_, shape) in zip(
            described, self.networks, example_inputs(self._task), self._task.shapes, strict=True
        ):
            if not network.variables:
                raise BadInput("the network has no trainable parameters.")
            if not isinstance(given, Node):
                check_output_shape(tuple(network.forward(example, False).shape[1:]), shape)

    def connect(self) -> None:
        for variable in self._variables:
            values = np.array(variable.numpy())
            self._setup.world.comm.Bcast(values)
            variable.assign(values)
        if self._setup.world.size > 1:
            self._exchange.connect(4 * self.parameters)
            self.metadata |= self._exchange.metadata

    def upload(self, batch: Batch) -> Sequence[Any]:
        if not self._setup.gpu:
            return batch
        with tf.device("GPU:0"):  # the only one that is visible
            return [tf.identity(array) for array in batch]

    def step(self, batches: Sequence[Sequence[Any]], learning_rate: float) -> None:
        if self._graph is None:
            self._graph = self._traced(self._step, batches)
        if self._setup.gpu and self._steps == 1:
            # In the first step, the search for kernels took scratch space.
            tf.config.experimental.reset_memory_stats("GPU:0")
        self._steps += 1
        arguments = [tf.convert_to_tensor(array) for batch in batches for array in batch]
        if self._setup.gpu:
            self.stopwatch.end_step(self._graph(np.float32(learning_rate), *arguments)[0])
            return
        self.stopwatch.lap(DATA)
        loss, stamps = self._graph(np.float32(learning_rate), *arguments)
        phases = [DATA, *[COMPUTE, SYNC, UPDATE] * len(self._updates)]
        spans = np.diff(stamps.numpy()).tolist()
        for phase, seconds in zip(phases, spans, strict=True):
            self.stopwatch.add(phase, seconds)
        self.stopwatch.end_step(loss)

    def squared_gradient_norms(self, batches: Sequence[Batch]) -> tuple[float, float]:
        self._norms_graph = self._norms_graph or self._traced(self._squared_norms, batches)
        before = [(each, each.numpy()) for network in self.networks for each in network.untrained]
        small, big = self._norms_graph(
            np.float32(0), *(tf.convert_to_tensor(a) for each in batches for a in each)
        )
        for variable, value in before:
            variable.assign(value)
        return float(small), float(big)

    def predict(self, batch: Batch) -> np.ndarray:
        # A graph for each shape would be traced anew for every sparse batch.
        specs = [tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in batch]
        return np.asarray(self._predict.get_concrete_function(specs)(list(batch)))

    def weights(self) -> list[np.ndarray]:
        return [
            array
            for network in self.networks
            for array in network.in_tree_layout([variable.numpy() for variable in network.variables])
        ]

    def named_weights(self) -> Iterator[tuple[str, np.ndarray]]:
        for number, variable in enumerate(self._variables):
            yield f"trainable.{number}", np.asarray(variable.numpy())
        for number, array in enumerate(self.own_state()):
            yield f"non_trainable.{number}", array

    def shared_state(self) -> list[np.ndarray]:
        return [np.array(variable.numpy()) for variable in self._shared_variables()]

    def own_state(self) -> list[np.ndarray]:
        return [np.array(variable.numpy()) for network in self.networks for variable in network.untrained]

    def restore(self, shared: list[np.ndarray], own: list[np.ndarray]) -> None:
        untrained = [variable for network in self.networks for variable in network.untrained]
        for variable, array in zip([*self._shared_variables(), *untrained], [*shared, *own], strict=True):
            variable.assign(array)

    def _shared_variables(self) -> list[tf.Variable]:
        return [
            *self._variables,
            *(variable for update in self._updates for variable in update.updater.state),
        ]

    def peak_device_bytes(self) -> int | None:
        return int(tf.config.experimental.get_memory_info("GPU:0")["peak"]) if self._setup.gpu else None

    def _traced(self, function: Callable[..., Any], batches: Sequence[Sequence[Any]]) -> Callable[..., Any]:
        """Returns a graph over the learning rate and each pass's arrays. Only sparse rows vary in length."""
        width, varying = len(batches[0]), (1, 2) if self._task.data == "sparse" else ()
        specs = [
            tf.TensorSpec([None] if n in varying else a.shape, a.dtype) for n, a in enumerate(batches[0])
        ]

        def flat_step(rate: tf.Tensor, *arrays: tf.Tensor) -> Any:
            return function(rate, [arrays[start : start + width] for start in range(0, len(arrays), width)])

        graph: Callable[..., Any] = tf.function(flat_step, autograph=False).get_concrete_function(
            tf.TensorSpec((), tf.float32), *specs * len(batches)
        )
        return graph

    def _step(self, rate: tf.Tensor, batches: list[Sequence[tf.Tensor]]) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the loss and, on a CPU, the time at the start and at the end of each phase.

        A time stamp runs on the host, and would wait there for all of a GPU's work so far.
        """
        stamps = [] if self._setup.gpu else [tf.timestamp()]

        def stamp(after: Any) -> Any:
            if not stamps:
                return tf.control_dependencies([])
            with tf.control_dependencies([stamps[-1], *tf.nest.flatten(after, expand_composites=True)]):
                stamps.append(tf.timestamp())
            return tf.control_dependencies(stamps[-1:])

        with tf.control_dependencies(stamps):
            passes = [prepare(self._task, batch) for batch in batches]
        losses, ready = [], stamp(passes)
        for update in self._updates:
            with ready:
                total: list[tf.Tensor] = []
                for batch in passes:
                    with tf.control_dependencies(total):  # one pass at a time, or memory is not saved
                        loss, gradients = update.gradients(*batch)
                    total = [a + b for a, b in zip(total, gradients, strict=True)] if total else gradients
                    losses.append(loss)
            # Horovod's operations wait for single gradients, not for this stamp, and so overlap the backward
            # pass. Those with side effects, such as the wait for MPI, keep their place after it.
            stamp(total)
            averaged = self._exchange.average(total)
            with stamp(averaged):
                applied = update.updater.apply(averaged, rate)
            ready = stamp(applied)
        return tf.add_n(losses) / len(passes), tf.stack(stamps) if stamps else tf.zeros(0)

    def _squared_norms(self, _: tf.Tensor, batches: list[Sequence[tf.Tensor]]) -> tuple[tf.Tensor, tf.Tensor]:
        (update,), parts, total = self._updates, [], list[tf.Tensor]()
        for batch in batches:
            with tf.control_dependencies(total):
                _, gradients = update.gradients(*prepare(self._task, batch))
            parts.append(tf.linalg.global_norm(gradients) ** 2)
            total = [a + b for a, b in zip(total, gradients, strict=True)] if total else gradients
        big = (
            tf.linalg.global_norm(self._exchange.average(total))
            * self._setup.settings.accumulate
            / len(batches)
        )
        scale = update.updater.scaled(tf.ones(()))
        return tf.add_n(parts) / len(parts) * (self._divisor / scale) ** 2, (big / scale) ** 2

    def _update(self, network: Network, loss_of: Callable[..., tf.Tensor]) -> _Update:
        settings = self._setup.settings
        updater = Updater(self._setup.recipe, network.variables, settings.precision == "fp16")

        def gradients(*batch: Any) -> tuple[tf.Tensor, list[tf.Tensor]]:
            with tf.GradientTape() as tape:
                loss = loss_of(*batch)
                target = updater.scaled(loss / self._divisor)
            found = tape.gradient(target, network.variables, unconnected_gradients="zero")
            if any(isinstance(gradient, tf.IndexedSlices) for gradient in found):
                self.metadata["sparse_gradients"] = "dense"
            return loss, [tf.convert_to_tensor(gradient) for gradient in found]

        # Only this part is compiled: Horovod's operations do not run under XLA.
        compiled = (
            tf.function(gradients, jit_compile=True, autograph=False) if settings.compile else gradients
        )
        return _Update(compiled, updater)

    def _has_sparse_layer(self) -> bool:
        trees = [network for network in self._setup.workload.networks() if isinstance(network, Node)]
        lookups = layers.Embedding | layers.TiedEmbedding | layers.SparseDense
        return any(isinstance(node.layer, lookups) for tree in trees for node in tree.walk())
