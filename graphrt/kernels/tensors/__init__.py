"""Ops that make, rearrange, index, reduce and transform whole tensors."""
