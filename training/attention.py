"""Causal attention for rows of different lengths, each over its own earlier parts.

On a CPU the backward pass is written out, because autograd would also differentiate the earlier parts,
which are constants, and rows whose gradient is zero. On a GPU one FlashAttention call serves all rows.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor


def attention(
    lengths: list[int], earlier: Sequence[Sequence[Tensor]], device: str
) -> Callable[[int, Tensor, Tensor], Tensor]:
    """Gives a function of a layer's number, its queries, and the tokens' own keys and values.

    Queries have the shape (token, head, channel), and are already scaled. The keys and values have the shape
    (key or value, head, token, channel), with fewer heads. Each row's `earlier` ones have a layer before that.
    """

    def by_rows(layer: int, q: Tensor, own: Tensor) -> Tensor:
        parts = [[part[layer] for part in row] for row in earlier]
        return cast(Tensor, cast(Any, _Attention).apply(q, own, lengths, parts))

    return by_rows if device == "cpu" else _packed(lengths, earlier, device)


def _packed(
    lengths: list[int], earlier: Sequence[Sequence[Tensor]], device: str
) -> Callable[[int, Tensor, Tensor], Tensor]:
    parts = {id(part): part for row in earlier for part in row}
    sizes = [*lengths, *(part.shape[3] for part in parts.values())]
    # The places of each row's own tokens, and then of each part's, once they are all side by side.
    spans = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    of_part = dict(zip(parts, spans[len(lengths) :]))
    seen = [np.concatenate([*(of_part[id(part)] for part in row), own]) for row, own in zip(earlier, spans)]
    index, totals = torch.from_numpy(np.concatenate(seen)).to(device), [len(each) for each in seen]
    starts = torch.tensor([[0, *lengths], [0, *totals]], device=device).cumsum(1).int()
    pool = [torch.cat(list(parts.values()), 3).transpose(2, 3).bfloat16()] if parts else []

    def attend(layer: int, q: Tensor, own: Tensor) -> Tensor:
        joined = torch.cat([own.transpose(1, 2).bfloat16(), *(each[layer] for each in pool)], 1)
        keys, values = joined.index_select(1, index)
        # Its causal mask is aligned with the end of the keys, so every query sees all the earlier parts.
        mixed: Tensor = torch.ops.aten._flash_attention_forward(
            q.bfloat16(), keys, values, *starts, max(lengths), max(totals), 0.0, True, False, scale=1.0
        )[0]
        return mixed

    return attend


def _grouped(x: Tensor, groups: int) -> Tensor:
    """Puts the heads that share a key together, as if they were more tokens."""
    return x.transpose(0, 1).reshape(groups, -1, x.shape[2])


def _ungrouped(x: Tensor, length: int) -> Tensor:
    return x.view(-1, length, x.shape[2]).transpose(0, 1)


def _joined(earlier: Sequence[Tensor], own: Tensor) -> Tensor:
    return torch.cat([torch.cat(list(earlier), 2).float(), own], 2) if earlier else own


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, own: Tensor, lengths: list[int], earlier: Sequence[Sequence[Tensor]]
    ) -> Tensor:
        groups, mixed, ctx.rows = own.shape[1], [], []
        future = torch.full((max(lengths), max(lengths)), -1e4, device=q.device).triu(1)
        for queries, fresh, parts in zip(torch.split(q, lengths), torch.split(own, lengths, 2), earlier):
            length, queries = len(queries), _grouped(queries, groups)
            keys, values = _joined(parts, fresh)
            scores = queries @ keys.mT
            scores.view(q.shape[1], length, -1)[..., -length:].add_(future[:length, :length])
            weights = scores.softmax(-1)
            mixed.append(_ungrouped(weights @ values, length))
            if any(ctx.needs_input_grad):
                ctx.rows.append((queries, fresh, parts, weights))
        return torch.cat(mixed)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        of_q, of_own = [], []
        lengths = [fresh.shape[2] for _, fresh, _, _ in ctx.rows]
        for gradient, (queries, fresh, parts, weights) in zip(torch.split(gradients[0], lengths), ctx.rows):
            if not gradient.sum():
                of_q.append(gradient)
                of_own.append(torch.zeros_like(fresh))
                continue
            length, of_mixed = len(gradient), _grouped(gradient, len(queries))
            keys, values = _joined(parts, fresh)
            of_weights = of_mixed @ values.mT
            of_scores = of_weights.sub_((of_weights * weights).sum(-1, keepdim=True)).mul_(weights)
            of_q.append(_ungrouped(of_scores @ keys, length))
            of_keys, of_values = of_scores[..., -length:].mT @ queries, weights[..., -length:].mT @ of_mixed
            of_own.append(torch.stack([of_keys, of_values]))
        ctx.rows = None
        return torch.cat(of_q), torch.cat(of_own, 2), None, None
