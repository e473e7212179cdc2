"""Ops that decode, resize and sample pictures."""
