"""Trains the router's and the retriever's adapters. docs/training.md is the manual."""
