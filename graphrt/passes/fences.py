"""Say which values are stored in memory, where XLA would choose badly."""

from collections.abc import Collection

from graphrt.ir import Program
from graphrt.passes.kinds import ELEMENTWISE, REDUCTIONS, SPATIAL
from graphrt.passes.rewrite import Rewrite

_STORING = {"_conv", "_conv_transpose", "_matmul", "_pool", "resize", "concat"}
_NORMS = {"group_norm", "layer_norm", "rms_norm", "log_softmax"}
_GREEDY = REDUCTIONS | _NORMS | {"_channels_first", "global_pool", "adaptive_pool"}
_COMPUTING = ELEMENTWISE | SPATIAL | {"_conv", "_conv_transpose", "_pool", "_matmul"}


def place_fences(program: Program, opaque: Collection[str]) -> Program:
    """Fence a computed value that a reduction reads, or that several ops read and one of them stores anyway.

    XLA would compute the first kind inside a library call, one operation at a time, and the second once per reader,
    which along a chain of residual additions keeps every earlier product alive. A fence never changes a value.
    """
    new = Rewrite(program, opaque)
    stored = set()
    for op in program.ops:
        for name in op.inputs[:1]:
            wanted = op.kind in _GREEDY or (op.kind in _STORING and new.uses[name] > 1)
            if wanted and new.producer(name, *_COMPUTING):
                stored.add(name)
    for op in program.ops:
        new.origin = op.origin
        new.keep(op)
        for name in op.outputs:
            if name in stored:
                new.alias[name] = new.add("_fence", name)
    return new.finish()
