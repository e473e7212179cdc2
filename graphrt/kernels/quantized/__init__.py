"""Quantised tensors, and weights that are stored as packed codes."""
