"""The retriever: a BERT sentence embedder, such as all-MiniLM-L6-v2, with a LoRA on its matrices."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor

from .chat import Json, Tool
from .disguise import words
from .files import replacing

RANK = 32
MAX_TOKENS = 160
TEXTS_PER_BATCH = {"cpu": 16, "cuda": 768}
MATRICES = (
    "attention.self.query",
    "attention.self.key",
    "attention.self.value",
    "attention.output.dense",
    "intermediate.dense",
    "output.dense",
)


def passages(tool: Tool) -> tuple[str, str]:
    """The product's two texts for a tool: its purpose, and the same with its parameters."""
    purpose = f"{' '.join(words(tool['name']))}: {tool.get('description') or ''}"
    return purpose, purpose + "".join(_parameters(tool["inputSchema"]))


def _parameters(schema: Json) -> Iterator[str]:
    if schema.get("description"):
        yield f": {schema['description']}"
    for choice in schema.get("enum", []):
        yield f", {' '.join(words(str(choice)))}"
    if "items" in schema:
        yield from _parameters(schema["items"])
    for name, field in schema.get("properties", {}).items():
        yield f". {' '.join(words(name))}"
        yield from _parameters(field)


class Embedder:
    def __init__(self, folder: Path, adapter: Path | None, device: str) -> None:
        config = json.loads((folder / "config.json").read_text("utf-8"))
        self.layers: int = config["num_hidden_layers"]
        self.heads: int = config["num_attention_heads"]
        self.epsilon: float = config["layer_norm_eps"]
        self.device = device
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.enable_truncation(MAX_TOKENS)
        self.tokenizer.enable_padding()
        self.weights = load_file(folder / "model.safetensors", device)
        self.lora: dict[str, Tensor] = {}
        for name in (f"encoder.layer.{at}.{matrix}" for at in range(self.layers) for matrix in MATRICES):
            outputs, inputs = self.weights[f"{name}.weight"].shape
            self.lora[f"{name}.lora_A.weight"] = (
                torch.randn(RANK, inputs, device=device) / (3 * inputs) ** 0.5
            )
            self.lora[f"{name}.lora_B.weight"] = torch.zeros(outputs, RANK, device=device)
        if adapter:
            saved = load_file(adapter, device)
            if saved.keys() != self.lora.keys():
                raise ValueError(f"{adapter} is not an adapter for the embedder in {folder}")
            self.lora = {name: saved[name].float() for name in self.lora}

    def save(self, path: Path) -> None:
        """The product merges the file at load: a weight becomes weight + lora_B @ lora_A."""
        with replacing(path) as partial:
            save_file({name: tensor.detach().half().cpu() for name, tensor in self.lora.items()}, partial)

    def texts(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors. Texts of like length share a batch, so that little of it is padding."""
        order = torch.tensor([len(text) for text in texts]).argsort()
        parts = torch.split(order, TEXTS_PER_BATCH[torch.device(self.device).type])
        return torch.cat([self._batch([texts[at] for at in part.tolist()]) for part in parts])[
            order.argsort()
        ]

    def tools(self, tools: Sequence[Tool]) -> Tensor:
        return self.paired([text for tool in tools for text in passages(tool)])

    def paired(self, texts: Sequence[str]) -> Tensor:
        """A unit vector for each tool, from its two passages."""
        # Without parameters the two are the same.
        places = {text: at for at, text in enumerate(dict.fromkeys(texts))}
        vectors = self.texts(list(places))[torch.tensor([places[text] for text in texts])]
        return F.normalize(vectors.view(len(texts) // 2, 2, -1).sum(1))

    def _batch(self, texts: list[str]) -> Tensor:
        encoded = self.tokenizer.encode_batch(texts)
        tokens = torch.from_numpy(np.array([each.ids for each in encoded])).to(self.device)
        mask = tokens.ne(self.tokenizer.token_to_id("[PAD]") or 0)
        x = self.weights["embeddings.word_embeddings.weight"][tokens]
        x = x + self.weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
        x = self._norm(x + self.weights["embeddings.token_type_embeddings.weight"][0], "embeddings")
        for layer in (f"encoder.layer.{at}" for at in range(self.layers)):
            q, k, v = (
                self._linear(x, f"{layer}.{name}").view(*tokens.shape, self.heads, -1).transpose(1, 2)
                for name in MATRICES[:3]
            )
            mixed = F.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2)
            x = x + self._linear(mixed, f"{layer}.attention.output.dense")
            x = self._norm(x, f"{layer}.attention.output")
            hidden = F.gelu(self._linear(x, f"{layer}.intermediate.dense"))
            x = self._norm(x + self._linear(hidden, f"{layer}.output.dense"), f"{layer}.output")
        return F.normalize((x * mask[..., None]).sum(1))

    def _linear(self, x: Tensor, name: str) -> Tensor:
        change = F.linear(F.linear(x, self.lora[f"{name}.lora_A.weight"]), self.lora[f"{name}.lora_B.weight"])
        return F.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]) + change

    def _norm(self, x: Tensor, name: str) -> Tensor:
        weight, bias = self.weights[f"{name}.LayerNorm.weight"], self.weights[f"{name}.LayerNorm.bias"]
        return F.layer_norm(x, x.shape[-1:], weight, bias, self.epsilon)
