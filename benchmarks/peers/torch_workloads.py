"""Five of mpibench's networks as plain PyTorch, each with one batch and its optimizer, for the peers."""

import itertools
import time

import torch
from torch import Tensor, nn
from torch.nn import functional

BATCH_SIZE = 128


def fcn5() -> nn.Module:
    widths = itertools.pairwise([784, 2048, 4096, 1024])
    hidden = [layer for pair in widths for layer in (nn.Linear(*pair), nn.Sigmoid())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(1024, 10))


def alexnet_r() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 5, padding=2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(32, 32, 5, padding=2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(inplace=True), nn.AvgPool2d(3, 2)),
        *(nn.Flatten(), nn.Linear(64 * 3 * 3, 10)),
    )


def conv_norm(inputs: int, filters: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, filters, 3, stride, 1, bias=False), nn.BatchNorm2d(filters))


class Block(nn.Module):
    def __init__(self, inputs: int, filters: int) -> None:
        super().__init__()
        self.extra = filters - inputs
        first = conv_norm(inputs, filters, 2 if self.extra else 1)
        self.body = nn.Sequential(first, nn.ReLU(inplace=True), conv_norm(filters, filters))

    def forward(self, x: Tensor) -> Tensor:
        shortcut = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.extra)) if self.extra else x
        return (self.body(x) + shortcut).relu_()


def resnet56() -> nn.Module:
    blocks = itertools.starmap(Block, itertools.pairwise([16] * 10 + [32] * 9 + [64] * 9))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(conv_norm(3, 16), nn.ReLU(inplace=True), *blocks, *head)


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(10_000, 256)
        self.lstm = nn.LSTM(256, 256, 2, batch_first=True)
        self.output = nn.Linear(256, 10_000)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.output(self.lstm(self.embedding(tokens))[0]).flatten(0, 1)


class Paced(nn.Module):
    """A twelfth of 4 MiB of gradients, and of 0.42 s of compute."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1365, 64))

    def forward(self, x: Tensor) -> Tensor:
        output = x + self.weight.mean(0)
        time.sleep(0.42 / 12 / 3)
        output.register_hook(lambda _: time.sleep(0.42 / 12 * 2 / 3))
        return output


# name: network, the shape of a sample, weight decay, the gradient's largest norm
_WORKLOADS = {
    "fcn5": (fcn5, (1, 28, 28), 0, None),
    "alexnet-r": (alexnet_r, (3, 32, 32), 0, None),
    "resnet56": (resnet56, (3, 32, 32), 1e-4, None),
    "lstm": (Lstm, (32,), 0, 5),
    "paced": (lambda: nn.Sequential(*(Paced() for _ in range(12))), (64,), 0, None),
}


class Workload:
    """As in the libraries' own benchmarks, the one batch is ready before the first step."""

    def __init__(self, name: str) -> None:
        build, shape, weight_decay, self.clip_norm = _WORKLOADS[name]
        self.network = build()
        self.optimizer = torch.optim.SGD(self.network.parameters(), 0.01, 0.9, weight_decay=weight_decay)
        if name == "lstm":
            self.inputs = torch.randint(256, (BATCH_SIZE, *shape))
            self.labels = torch.randint(256, (self.inputs.numel(),))
        else:
            self.inputs, self.labels = torch.randn(BATCH_SIZE, *shape), torch.randint(10, (BATCH_SIZE,))

    def backward(self, network: nn.Module) -> None:
        functional.cross_entropy(network(self.inputs), self.labels).backward()

    def clip(self) -> None:
        if self.clip_norm:
            nn.utils.clip_grad_norm_(self.network.parameters(), self.clip_norm)
