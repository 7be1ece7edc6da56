"""Granite, read from the product's own 4-bit file, with a LoRA on its matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from .attention import attention
from .dialect import VERSION_KEY
from .files import replacing
from .frozen import FrozenMatrix

# Matrices that read the same input are multiplied as one.
QKV, OUTPUT = ("attn_q", "attn_k", "attn_v"), ("attn_output",)
GATE_UP, DOWN = ("ffn_gate", "ffn_up"), ("ffn_down",)
GROUPS = (QKV, OUTPUT, GATE_UP, DOWN)
FIRST_TUNED_LAYER = 4
# The first layers do not survive rounding to 8 bits.
FIRST_ROUNDED_LAYER = 3
RANK = 16


@dataclass(frozen=True)
class Row:
    """Tokens from position `start`, which attend to each other and to parts computed earlier.

    A part's keys and values have the shape (layer, key or value, head, token, channel).
    """

    tokens: Sequence[int]
    start: int
    parts: Sequence[Tensor]
    # As a part, the row is kept as if it and what it saw had stood this many positions later.
    shift: int = 0


class Granite:
    def __init__(self, path: Path, device: str) -> None:
        reader = gguf.GGUFReader(path)
        if "granite.block_count" not in reader.fields:
            raise ValueError(f"{path} is not a Granite model; `shortlist models path` prints the right file")

        def setting(key: str) -> float:
            return float(reader.fields[f"granite.{key}"].contents())

        def weight(name: str) -> Tensor:
            tensor = stored[f"{name}.weight"]
            return torch.from_numpy(np.array(gguf.dequantize(tensor.data, tensor.tensor_type))).to(device)

        stored = {tensor.name: tensor for tensor in reader.tensors}
        self.device = device
        self.layers, self.head_size = int(setting("block_count")), int(setting("rope.dimension_count"))
        self.attention_scale, self.residual_scale = setting("attention.scale"), setting("residual_scale")
        self.embedding_scale, self.logit_scale = setting("embedding_scale"), setting("logit_scale")
        channels = torch.arange(0, self.head_size, 2, device=device) / self.head_size
        self.frequencies: Tensor = setting("rope.freq_base") ** -channels
        self.embeddings = weight("token_embd")
        norms = (name.removesuffix(".weight") for name in stored if name.endswith("norm.weight"))
        self.norms = {name: weight(name) for name in norms}
        self.matrices: dict[tuple[int, tuple[str, ...]], tuple[FrozenMatrix, list[int]]] = {}
        self.lora: dict[str, Tensor] = {}
        for layer in range(self.layers):
            for group in GROUPS:
                weights = {f"blk.{layer}.{name}": weight(f"blk.{layer}.{name}") for name in group}
                matrix = FrozenMatrix(torch.cat(list(weights.values())), layer >= FIRST_ROUNDED_LAYER)
                self.matrices[layer, group] = matrix, [len(each) for each in weights.values()]
                for name, each in weights.items() if layer >= FIRST_TUNED_LAYER else ():
                    outputs, inputs = each.shape
                    self.lora[f"{name}.weight.lora_a"] = (
                        torch.randn(RANK, inputs, device=device) / inputs**0.5
                    )
                    self.lora[f"{name}.weight.lora_b"] = torch.zeros(outputs, RANK, device=device)

    def load_adapter(self, path: Path) -> int:
        """Returns the version of the format that it was trained on."""
        reader = gguf.GGUFReader(path)
        saved = {each.name: torch.from_numpy(np.array(each.data)) for each in reader.tensors}
        if {name: each.shape for name, each in saved.items()} != {n: t.shape for n, t in self.lora.items()}:
            raise ValueError(f"{path} is not an adapter of rank {RANK} for this model")
        for name, tensor in self.lora.items():
            tensor.data.copy_(saved[name])
        return int(reader.fields[VERSION_KEY].contents()) if VERSION_KEY in reader.fields else 1

    def save_adapter(self, path: Path, version: int) -> None:
        with replacing(path) as partial:
            writer = gguf.GGUFWriter(partial, "granite")
            writer.add_type("adapter")
            writer.add_string("adapter.type", "lora")
            writer.add_float32("adapter.lora.alpha", float(RANK))
            writer.add_uint32(VERSION_KEY, version)
            for name, tensor in self.lora.items():
                writer.add_tensor(name, tensor.detach().half().cpu().numpy())
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()

    def states(self, rows: Sequence[Row]) -> Tensor:
        """The last hidden states, row after row, with the adapter on."""
        return self._forward(rows, None)

    def parts(self, rows: Sequence[Row]) -> list[Tensor]:
        """Each row's keys and values, with the adapter off."""
        layers: list[Tensor] = []
        with torch.no_grad():
            self._forward(rows, layers)
        return [part.clone() for part in torch.split(torch.stack(layers), [len(r.tokens) for r in rows], 3)]

    def logits(self, states: Tensor, vocabulary: Tensor | None = None) -> Tensor:
        table = self.embeddings if vocabulary is None else self.embeddings[vocabulary]
        return F.linear(states, table) / self.logit_scale

    def _forward(self, rows: Sequence[Row], keep: list[Tensor] | None) -> Tensor:
        """Runs rows side by side. Given `keep`, the adapter is off and keys and values go into it."""
        lengths, adapted = [len(row.tokens) for row in rows], keep is None
        tokens = torch.from_numpy(np.concatenate([row.tokens for row in rows])).to(self.device)
        positions = np.concatenate([np.arange(len(row.tokens)) + row.start for row in rows])
        turns = self._turns(positions)
        kept_turns = self._turns(positions + np.repeat([row.shift for row in rows], lengths))
        attend = attention(lengths, [row.parts for row in rows], self.device)
        x = self.embeddings[tokens] * self.embedding_scale
        for layer in range(self.layers):
            projected = self._linear(self._norm(x, f"blk.{layer}.attn_norm"), layer, QKV, adapted)
            q, k, v = (each.float().reshape(len(x), -1, self.head_size) for each in projected)
            if keep is not None:
                keep.append(torch.stack([_rotated(k, kept_turns), v]).transpose(1, 2).half())
            own = torch.stack([_rotated(k, turns), v]).transpose(1, 2)
            mixed = attend(layer, _rotated(q, turns) * self.attention_scale, own)
            [change] = self._linear(mixed.flatten(1), layer, OUTPUT, adapted)
            x = torch.add(x, change, alpha=self.residual_scale)
            gate, up = self._linear(self._norm(x, f"blk.{layer}.ffn_norm"), layer, GATE_UP, adapted)
            [change] = self._linear(F.silu(gate) * up, layer, DOWN, adapted)
            x = torch.add(x, change, alpha=self.residual_scale)
        return self._norm(x, "output_norm")

    def _turns(self, positions: NDArray[np.int_]) -> Tensor:
        """The rotation of each pair of channels at each position, as a complex number."""
        angles = torch.from_numpy(positions).to(self.device)[:, None, None] * self.frequencies
        return torch.polar(torch.ones_like(angles), angles)

    def _linear(self, x: Tensor, layer: int, group: tuple[str, ...], adapted: bool) -> Sequence[Tensor]:
        matrix, sizes = self.matrices[layer, group]
        tuned = group if adapted and layer >= FIRST_TUNED_LAYER else ()
        a, b = ([self.lora[f"blk.{layer}.{name}.weight.lora_{side}"] for name in tuned] for side in "ab")
        return torch.split(matrix.linear(x, a, b), sizes, 1)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.norms[name], 1e-5)


def _rotated(x: Tensor, turns: Tensor) -> Tensor:
    """Rotary position embedding, over neighbouring pairs of channels as in llama.cpp."""
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(-2)
