"""Writes the folder that `shortlist --adapter` loads. src/models/trained.rs reads it."""

import hashlib
import json
from pathlib import Path

from ..chat import Json
from ..files import replacing
from .product import write_text

VERSION = 1
ROUTER, RETRIEVER = "router.gguf", "retriever.safetensors"


def publish(folder: Path, export: Json, router: Path, retriever: Path, **fields: object) -> Path:
    """`export` is the product's account of the base models, and `fields` go into adapter.json."""

    def entry(model: Json, source: Path, file: str) -> Json:
        content = source.read_bytes()
        with replacing(folder / file) as partial:
            partial.write_bytes(content)
        adapter = {"file": file, "sha256": hashlib.sha256(content).hexdigest()}
        return {"name": model["name"], "revision": model["revision"], "adapter": adapter}

    model, embedder = entry(export["model"], router, ROUTER), entry(export["embedder"], retriever, RETRIEVER)
    model["adapter"]["calibration"] = export["model"]["calibration"]
    manifest = {"version": VERSION, **fields, "model": model, "embedder": embedder}
    write_text(folder / "adapter.json", json.dumps(manifest, indent=2) + "\n")
    return folder
