"""Trains both adapters on one catalog, for its owner. `scripts/train` runs it, and docs/training.md describes it."""
