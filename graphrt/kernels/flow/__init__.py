"""Ops that run sub-programs, and the sequences and optionals that pass between them."""
