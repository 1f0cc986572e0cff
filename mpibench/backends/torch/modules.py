"""The layers that torch.nn does not have."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mpibench.workload import layers
from mpibench.workload.pacing import Pacer


class Block(nn.Sequential):
    pass


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


class Concatenate(nn.Module):
    def __init__(self, branches: list[nn.Module], axis: int) -> None:
        super().__init__()
        self.branches, self.axis = nn.ModuleList(branches), axis

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], self.axis)


class PaddedShortcut(nn.Module):
    def __init__(self, extra_channels: int, stride: int) -> None:
        super().__init__()
        self.extra_channels, self.stride = extra_channels, stride

    def forward(self, x: Tensor) -> Tensor:
        return functional.pad(x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, 0, self.extra_channels))


class Reshape(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        x = (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).reshape(-1, *self.shape)
        return x.permute(0, 3, 1, 2).contiguous() if x.ndim == 4 else x


class TiedEmbedding(nn.Module):
    def __init__(self, vocabulary: int, width: int, body: nn.Module) -> None:
        super().__init__()
        self.embedding, self.body = nn.Embedding(vocabulary, width), body

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.linear(self.body(self.embedding(tokens)), self.embedding.weight)


class Positions(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(shape))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.table


class ClassToken(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.empty(1, width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.token.to(x.dtype).expand(len(x), -1, -1), x], 1)


class FirstToken(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, 0]


class RmsNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Its fused kernel needs one type, and autocast leaves the gain in fp32.
        return functional.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class Gate(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        gate, values = x.chunk(2, -1)
        return self.activation(gate) * values


class Rotary(nn.Module):
    """All layers of a network share one, so that its table is held once."""

    table: Tensor

    def __init__(self, layer: layers.Attention, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("table", torch.from_numpy(layer.rotations(shape)))

    def forward(self, x: Tensor) -> Tensor:
        cosines, sines = self.table.to(x.dtype)
        return x * cosines + x.roll(x.shape[3] // 2, 3) * sines


class Attention(nn.Module):
    def __init__(self, layer: layers.Attention, rotary: Rotary | None) -> None:
        super().__init__()
        self.split, self.is_causal, self.rotary = layer.split, layer.is_causal, rotary

    def forward(self, x: Tensor) -> Tensor:
        heads = x.unflatten(2, (sum(self.split), -1)).split(self.split, 2)
        query, key, value = (each.transpose(1, 2) for each in heads)
        if self.rotary is not None:
            query, key = self.rotary(query), self.rotary(key)
        if (group := self.split[0] // self.split[1]) > 1:  # with enable_gqa, fp32 has no fused GPU kernel
            key, value = (each.repeat_interleave(group, 1) for each in (key, value))
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=self.is_causal)
        return attended.transpose(1, 2).flatten(2)


class Lstm(nn.Module):
    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, units, batch_first=True)
        # PyTorch has two biases per gate; the second stays at zero.
        self.lstm.get_parameter("bias_hh_l0").requires_grad_(False).zero_()

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and torch.is_autocast_enabled("cpu"):
            # Given fp32, torch 2.13 picks oneDNN's kernel before it casts, and fails on CPUs without bf16.
            x = x.to(torch.get_autocast_dtype("cpu"))
        return self.lstm(x)[0]


class SparseDense(nn.Module):
    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.table, self.bias = nn.Parameter(torch.empty(inputs, units)), nn.Parameter(torch.empty(units))

    def forward(self, rows: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        offsets, columns, values = rows
        summed = functional.embedding_bag(
            columns, self.table, offsets, mode="sum", per_sample_weights=values, include_last_offset=True
        )
        return summed + self.bias


class Paced(nn.Module):
    def __init__(self, layer: layers.Paced, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.weight, self._pacer = nn.Parameter(torch.empty(shape)), Pacer(layer.seconds, layer.jitter)

    def forward(self, x: Tensor) -> Tensor:
        output = x + self.weight.mean(0)
        if output.requires_grad:
            self._pacer.forward(len(x))
            output.register_hook(lambda _: self._pacer.backward())
        return output
