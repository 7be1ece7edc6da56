"""Ranks a catalog's tools for a decision, as the product's retrieval would without BM25."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .corpus import Catalog
from .decisions import decisions
from .embedder import Embedder


class Ranker:
    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        self.vectors: dict[Catalog, Tensor] = {}
        self.queries: dict[str, Tensor] = {}

    def embed_ahead(self, catalogs: Sequence[Catalog], faster: Embedder) -> None:
        """Has a copy of the embedder on a GPU embed every tool and case now."""
        queries = list({each.query for c in catalogs for case in c.cases for each in decisions(case)})
        with torch.no_grad():
            self.queries = dict(zip(queries, faster.texts(queries).cpu()))
            vectors = faster.tools([tool for each in catalogs for tool in each.tools.values()]).cpu()
        self.vectors = dict(zip(catalogs, torch.split(vectors, [len(each.tools) for each in catalogs])))

    def scores(self, catalog: Catalog, query: str) -> dict[str, float]:
        """Each tool's cosine with the query, best first."""
        with torch.no_grad():
            if catalog not in self.vectors:
                self.vectors[catalog] = self.embedder.tools(list(catalog.tools.values()))
            vector = self.queries[query] if query in self.queries else self.embedder.texts([query])[0]
        scores = self.vectors[catalog] @ vector
        return dict(sorted(zip(catalog.tools, scores.tolist()), key=lambda pair: -pair[1]))
