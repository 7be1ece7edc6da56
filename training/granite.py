"""Granite, read from the product's own 4-bit file, with a LoRA on its matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import attend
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

    def load_adapter(self, path: Path) -> None:
        saved = {each.name: torch.from_numpy(np.array(each.data)) for each in gguf.GGUFReader(path).tensors}
        if {name: each.shape for name, each in saved.items()} != {n: t.shape for n, t in self.lora.items()}:
            raise ValueError(f"{path} is not an adapter of rank {RANK} for this model")
        for name, tensor in self.lora.items():
            tensor.data.copy_(saved[name])

    def save_adapter(self, path: Path) -> None:
        with replacing(path) as partial:
            writer = gguf.GGUFWriter(partial, "granite")
            writer.add_type("adapter")
            writer.add_string("adapter.type", "lora")
            writer.add_float32("adapter.lora.alpha", float(RANK))
            for name, tensor in self.lora.items():
                writer.add_tensor(name, tensor.detach().half().cpu().numpy())
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()

    def states(self, rows: Sequence[Row]) -> list[Tensor]:
        """Each row's last hidden states, with the adapter on."""
        return list(torch.split(self._forward(rows, None), [len(row.tokens) for row in rows]))

    def parts(self, rows: Sequence[Row]) -> list[Tensor]:
        """Each row's keys and values, with the adapter off."""
        layers: list[Tensor] = []
        with torch.no_grad():
            self._forward(rows, layers)
        return [part.clone() for part in torch.split(torch.stack(layers), [len(r.tokens) for r in rows], 3)]

    def moved(self, part: Tensor, by: int) -> Tensor:
        """A part as if it had been computed `by` positions later."""
        return torch.stack([_rotated(part[:, 0].float(), by * self.frequencies).half(), part[:, 1]], 1)

    def logits(self, states: Tensor, vocabulary: Tensor | None = None) -> Tensor:
        table = self.embeddings if vocabulary is None else self.embeddings[vocabulary]
        return F.linear(states, table) / self.logit_scale

    def _forward(self, rows: Sequence[Row], keep: list[Tensor] | None) -> Tensor:
        """Runs rows side by side. Given `keep`, the adapter is off and keys and values go into it."""
        tokens = torch.tensor([token for row in rows for token in row.tokens], device=self.device)
        positions = [row.start + at for row in rows for at in range(len(row.tokens))]
        angles = torch.tensor(positions, device=self.device)[:, None, None] * self.frequencies
        lengths, adapted = [len(row.tokens) for row in rows], keep is None
        x = self.embeddings[tokens] * self.embedding_scale
        for layer in range(self.layers):
            projected = self._linear(self._norm(x, f"blk.{layer}.attn_norm"), layer, QKV, adapted)
            q, k, v = (each.reshape(len(x), -1, self.head_size) for each in projected)
            own = torch.stack([_rotated(k, angles), v]).transpose(1, 2)
            if keep is not None:
                keep.append(own.half())
            earlier = [[part[layer] for part in row.parts] for row in rows]
            mixed = attend(_rotated(q, angles) * self.attention_scale, own, lengths, earlier)
            [change] = self._linear(mixed.flatten(1), layer, OUTPUT, adapted)
            x = torch.add(x, change, alpha=self.residual_scale)
            gate, up = self._linear(self._norm(x, f"blk.{layer}.ffn_norm"), layer, GATE_UP, adapted)
            [change] = self._linear(F.silu(gate) * up, layer, DOWN, adapted)
            x = torch.add(x, change, alpha=self.residual_scale)
        return self._norm(x, "output_norm")

    def _linear(self, x: Tensor, layer: int, group: tuple[str, ...], adapted: bool) -> Sequence[Tensor]:
        matrix, sizes = self.matrices[layer, group]
        tuned = group if adapted and layer >= FIRST_TUNED_LAYER else ()
        a, b = ([self.lora[f"blk.{layer}.{name}.weight.lora_{side}"] for name in tuned] for side in "ab")
        return torch.split(matrix.linear(x, a, b), sizes, 1)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.norms[name], 1e-5)


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    """Rotary position embedding, over neighbouring pairs of channels as in llama.cpp."""
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)
