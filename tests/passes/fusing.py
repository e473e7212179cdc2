"""The fusing passes alone."""

from collections import Counter

from graphrt.passes.pipeline import FUSE, FUSE_DIRECT, run


def fuse(program, direct=False, held=None):
    return run(program, lambda _: FUSE_DIRECT if direct else FUSE, held)


def kinds(program):
    return Counter(op.kind for op in program.walk() if op.kind != "constant")
