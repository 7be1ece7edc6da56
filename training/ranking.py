"""Ranks a catalog's tools for a decision, as the product's retrieval would without BM25."""

import torch
from torch import Tensor

from .corpus import Catalog
from .embedder import Embedder


class Ranker:
    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        self.vectors: dict[Catalog, Tensor] = {}

    def scores(self, catalog: Catalog, query: str) -> dict[str, float]:
        """Each tool's cosine with the query, best first."""
        with torch.no_grad():
            if catalog not in self.vectors:
                self.vectors[catalog] = self.embedder.tools(list(catalog.tools.values()))
            scores = self.vectors[catalog] @ self.embedder.texts([query])[0]
        return dict(sorted(zip(catalog.tools, scores.tolist()), key=lambda pair: -pair[1]))
