"""Multiplies by a frozen matrix and its LoRA, which is where training spends most of its time.

On an x86 CPU the frozen product runs in 8-bit integers, more than twice as fast as in floats. The
backward pass skips tokens whose gradient is zero, so a row that the loss leaves out costs no more. On a
GPU everything is in bfloat16, and left to autograd.
"""

import functools
import platform
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

HADAMARD = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5] * 5)
# Without VNNI, pairs of products are summed in 16 bits. Weights this small almost never overflow that.
WEIGHT_LEVELS = 90
INPUT_LEVELS = 127


def _scaled(x: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """Rows within ±levels, and their scales. The rotation spreads out Granite's few huge channels."""
    x = (x.reshape(-1, len(HADAMARD)) @ HADAMARD).view(x.shape)
    scale = torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True)).clamp_(min=1e-30) / levels
    return x.div_(scale), scale


def _integer_product(weight: Tensor) -> Callable[[Tensor], Tensor]:
    rows, scales = _scaled(weight.contiguous(), WEIGHT_LEVELS)
    packed = torch.ops.onednn.qlinear_prepack(rows.round().to(torch.int8), [600, weight.shape[1]])
    zero_points = torch.zeros(len(weight), dtype=torch.long)

    def product(x: Tensor) -> Tensor:
        x, scale = _scaled(x, INPUT_LEVELS)
        unsigned = x.add_(128.5).to(torch.uint8)
        out: Tensor = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, packed, scales[:, 0], zero_points, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return out.mul_(scale)

    return product


def _float_product(weight: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda x: x @ weight.T


class FrozenMatrix:
    def __init__(self, weight: Tensor, may_round: bool) -> None:
        rounded = may_round and weight.is_cpu and platform.machine() in ("x86_64", "AMD64")
        weight = weight if weight.is_cpu else weight.bfloat16()
        product = _integer_product if rounded else _float_product
        self.times, self.times_transposed = product(weight), product(weight.T)

    def linear(self, x: Tensor, a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
        """x @ (weight + b @ a).T, with one pair of factors for each matrix stacked in this one."""
        x = x if x.is_cpu else x.bfloat16()
        if not a:
            return self.times(x)
        if not x.is_cpu:
            factors: Tensor = cast(Any, torch).block_diag(*b)
            return torch.addmm(self.times(x), x @ torch.cat(list(a)).bfloat16().T, factors.bfloat16().T)
        return cast(Tensor, cast(Any, _Linear).apply(x, self, torch.cat(list(a)), *b))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: FrozenMatrix, a: Tensor, *b: Tensor) -> Tensor:
        out, low = matrix.times(x), x @ a.T
        for columns, part, factor in zip(torch.split(out, [len(f) for f in b], 1), low.chunk(len(b), 1), b):
            columns.addmm_(part, factor.T)
        ctx.matrix = matrix
        ctx.save_for_backward(x, low, a, *b)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, low, a, *b = ctx.saved_tensors
        active = gradients[0].sum(1).nonzero()[:, 0]
        if len(active) == 0:
            return (None,) * (3 + len(b))
        gradient = gradients[0].index_select(0, active)
        columns = torch.split(gradient, [len(factor) for factor in b], 1)
        of_b = [part.T @ each for part, each in zip(columns, low.index_select(0, active).chunk(len(b), 1))]
        of_low = torch.cat([part @ factor for part, factor in zip(columns, b)], 1)
        of_x = ctx.matrix.times_transposed(gradient).addmm_(of_low, a)
        return torch.zeros_like(x).index_copy_(0, active, of_x), None, of_low.T @ x[active], *of_b
