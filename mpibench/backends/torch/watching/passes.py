"""Sees the calls of whole networks, and the backward passes."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mpibench.backends.torch.event_stopwatch import gpu_stopwatch
from mpibench.backends.torch.ready_times import ReadyTimes
from mpibench.backends.torch.watching.counting import Counting
from mpibench.backends.torch.watching.inputs import InputSamples, holds_tokens, input_tensor
from mpibench.backends.torch.watching.padding import Padding
from mpibench.backends.torch.watching.probe import GradientProbe
from mpibench.backends.torch.watching.weights import sample_weights
from mpibench.backends.torch.watching.wrapping import Leave, Wrappers, is_capturing
from mpibench.errors import BadInput
from mpibench.hardware.accelerators import find_gpus
from mpibench.runtime.stopwatch import Stopwatch
from mpibench.runtime.timeline.marks import Activity, Input, Pass
from mpibench.runtime.timeline.timeline import Timeline

_OUTSIDE_PASSES = Activity.OWN_CODE, Activity.UPDATE
_TRAINING_CALLS = Activity.FORWARD, Activity.UNSURE
_SAMPLED_CALLS = *_TRAINING_CALLS, Activity.FROZEN
_MOST_CALLS = 8  # among which a second call on the same tokens is noticed
_SETTLING_STEPS = 3  # in which a network that seemed frozen may still turn out to be trained

ById = weakref.WeakValueDictionary[int, nn.Module]  # a module may not be hashable


class Passes:
    """Hooks on the modules would be copied and pickled with them, so the class's call is wrapped."""

    def __init__(self, wrappers: Wrappers, on_gpu: Callable[[], None]) -> None:
        self._on_gpu = on_gpu
        self._in_network: list[int] = []  # the one that is running. The calls of its layers are left alone
        self.trained, self._parts, self.frozen = ById(), ById(), ById()
        self._batch_first: dict[int, bool] = {}
        self._wrappers_of: dict[int, int] = {}  # the trained network that is only a shell around a module
        self._tokens: list[Tensor] = []  # that were given since the last backward pass
        self.after_backward: Callable[[Timeline], None] | None = None  # for the pass that is under way
        self.unscaled: tuple[int, Any] = (0, None)  # the identity of a scaled loss, and the loss itself
        self.probe: GradientProbe | None = None
        self.timing: ReadyTimes | None = None
        self.scaler: Any = None
        self.begin_anew()
        wrappers.wrap(nn.Module, "__call__", self._call, self._in_network)
        wrappers.wrap(nn.Module, "train", self._switch, self._in_network)
        wrappers.wrap(torch.autograd, "backward", self._backward)
        wrappers.wrap(torch.autograd, "grad", self._gradient)

    def begin_anew(self) -> None:
        self.trained.clear()
        self.samples, self.padding = InputSamples(), Padding()
        self.weight_samples: dict[int, Tensor | None] | None = None
        self._counting = Counting(self.padding)

    def start_on(self, timeline: Timeline, device: torch.device) -> None:
        if device.type in ("cpu", "meta"):
            timeline.start(Stopwatch(), None)
            return
        found = find_gpus("gpu")
        wanted = device.type, device.index
        if not (own := [gpu for gpu in found.gpus if (gpu.vendor.torch_device, gpu.index) == wanted]):
            raise BadInput(
                f"the script trains on {device}, which cannot be timed: {found.error or 'it was not found'}."
            )
        timeline.start(gpu_stopwatch(own[0]), own[0])
        self._on_gpu()

    def _call(self, timeline: Timeline, network: nn.Module, /, *inputs: Any, **named: Any) -> Leave | None:
        if timeline.stack[-1] not in _OUTSIDE_PASSES or is_capturing(timeline):
            return None
        if not (activity := self._activity(timeline, network)):
            return None
        trains, tensor = activity in _TRAINING_CALLS, input_tensor(inputs, named)
        if trains and not timeline.started:
            self.start_on(timeline, next(network.parameters()).device)
        if trains and self.probe:
            self.probe.before_forward(tensor, timeline.drawn_batches())
        if self.weight_samples is None and trains and timeline.begun + 1 >= timeline.steps_to_layout:
            self.weight_samples = sample_weights(self.trained.values())  # no update is half done here
        call = self._input(network, tensor, trains)
        is_sampled = self.samples.is_open and timeline.started and activity in _SAMPLED_CALLS
        if is_sampled and tensor is not None and not call.is_activation:
            self.samples.note_input(tensor)
        if tensor is not None and call.tokens:
            self.padding.note_tokens(tensor, inputs, named, len(timeline.work) >= timeline.warmup_steps)
        self._in_network.append(id(network))
        depth = timeline.enter(activity, call)
        if trains and self.timing and not timeline.profiling:  # counting would have slowed the step
            self.timing.begin_pass()
        stop_counting = self._counting.call(timeline, call, trains)

        def leave(_: Any) -> None:
            if stop_counting:
                stop_counting(None)
            self._in_network.clear()
            timeline.leave(depth)

        return leave

    def _activity(self, timeline: Timeline, network: nn.Module) -> Activity | None:
        """Returns None for a module without weights, such as a loss."""
        key, learning = id(network), torch.is_grad_enabled()
        if learning and network.training and key in self.trained:  # most are
            return Activity.FORWARD
        if key not in self._parts:
            if key in self.frozen and len(timeline.work) >= _SETTLING_STEPS:
                return Activity.FROZEN
            if next(network.parameters(), None) is None:
                return None
            may_learn = learning and (network.training or not self.trained)
            if not (may_learn and any(each.requires_grad for each in network.parameters())):
                self.frozen[key] = network
                return Activity.FROZEN
        if learning and key not in self.trained and (network.training or key not in self._parts):
            self._adopt(network)
        if learning:
            return Activity.FORWARD if network.training else Activity.UNSURE
        return self._without_gradients(network.training)

    def _without_gradients(self, training: bool) -> Activity:
        """One of several networks may rest in evaluation mode while another is trained on its output."""
        return Activity.INFERENCE if training or len(self.trained) > 1 else Activity.EVALUATION

    def _adopt(self, network: nn.Module) -> None:
        modules = list(network.modules())
        self._parts.update((id(each), each) for each in modules)
        for inner in modules:  # it was called by itself before it was wrapped
            self.trained.pop(id(inner), None)
        self.trained[id(network)] = network
        self._batch_first[id(network)] = all(getattr(each, "batch_first", True) for each in modules)
        self.padding.note_network(modules)
        inner = network
        while len(children := list(inner.children())) == 1 and not list(inner.parameters(recurse=False)):
            inner = children[0]
            self._wrappers_of[id(inner)] = id(network)

    def _input(self, network: nn.Module, tensor: Tensor | None, trains: bool) -> Input:
        key = id(network) if trains else self._wrappers_of.get(id(network), id(network))
        if tensor is None:
            return Input(key)
        shape, tokens = tuple(tensor.shape), 0
        if trains and holds_tokens(tensor) and not any(each is tensor for each in self._tokens):
            tokens = tensor.numel()
            self._tokens = [*self._tokens[-_MOST_CALLS:], tensor]
        batch_first = self._batch_first.get(key, True) or len(shape) > 3  # as images always have it
        return Input(key, shape, tokens, batch_first, tensor.requires_grad)

    def _switch(self, timeline: Timeline, module: nn.Module, /, mode: bool = True) -> None:
        if id(module) in self.trained and mode != module.training:
            timeline.leave(timeline.enter(Activity.SWITCH_BACK if mode else self._without_gradients(False)))

    def _backward(self, timeline: Timeline, /, tensors: Any, *_: Any, **__: Any) -> Leave | None:
        first = tensors[0] if isinstance(tensors, list | tuple) and tensors else tensors
        if not isinstance(first, Tensor) or is_capturing(timeline):
            return None
        if not timeline.started:
            self.start_on(timeline, first.device)
        self._tokens = []
        own = None if Activity.BACKWARD in timeline.stack else Pass(None)  # reentrant checkpoints nest passes
        depth = timeline.enter(Activity.BACKWARD, own)
        # DDP and FSDP wait in a callback at the end of the pass. One that is queued earlier runs just before.
        engine: Any = torch.autograd.Variable._execution_engine
        hook = None
        if first.requires_grad and not compiles_backward():
            hook = first.register_hook(lambda _: engine.queue_callback(lambda: timeline.enter(Activity.WAIT)))
        stop_counting = self._counting.backward(timeline)

        def leave(_: Any) -> None:
            if stop_counting:
                stop_counting(None)
            if hook:
                hook.remove()
            if own:
                own.loss = self._loss(timeline, first)
            if own and self.probe:
                self.probe.after_pass(self.scaler)
            timeline.leave(depth)
            if own and (after := self.after_backward):
                self.after_backward = None
                after(timeline)

        return leave

    def _gradient(self, timeline: Timeline, /, *arguments: Any, **keywords: Any) -> Leave | None:
        """With create_graph it is part of a loss, such as a gradient penalty."""
        inner = timeline.stack[-1] != Activity.OWN_CODE or keywords.get("create_graph")
        if inner or not timeline.started or is_capturing(timeline):
            return None
        depth = timeline.enter(Activity.BACKWARD, Pass(None))
        stop_counting, self._tokens = self._counting.backward(timeline), []

        def leave(_: Any) -> None:
            if stop_counting:
                stop_counting(None)
            timeline.leave(depth)

        return leave

    def _loss(self, timeline: Timeline, tensor: Tensor) -> Tensor | None:
        (scaled, loss), self.unscaled = self.unscaled, (0, None)
        loss = loss if scaled == id(tensor) else tensor
        on_own_device = loss.is_cpu == (timeline.gpu is None)
        plain = (
            type(loss) is Tensor and loss.numel() == 1 and not loss.is_complex()
        )  # a DTensor would communicate
        return loss.detach() if plain and on_own_device else None


def compiles_backward() -> bool:
    return bool(
        getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)
    )
