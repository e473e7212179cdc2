"""Put back together what exporters take apart: norms, activations and attention. No input's shape is needed."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from graphrt.ir import Op, Program
from graphrt.ir.inference import Inference, infer
from graphrt.passes.fusion import activations, attention, decoders, norms
from graphrt.passes.fusion.blocks import use_block_products
from graphrt.passes.fusion.graph import Graph
from graphrt.passes.fusion.integers import use_integer_products
from graphrt.passes.fusion.patterns import apply_fusions
from graphrt.passes.fusion.siblings import merge_siblings
from graphrt.passes.fusion.tidy import tidy

_FUSIONS = (*norms.FUSIONS, *activations.FUSIONS, *attention.FUSIONS)


def fuse(
    program: Program, opaque: Collection[str] = (), *, direct: bool = False, tally: Counter[str] | None = None
) -> Program:
    """A whole program, with its sub-programs, in fewer ops. It keeps its arguments, and has no identity or dead op.

    Ops of the kinds in `opaque` are neither matched nor added. `direct` adds the rewrites that pay only where ops run
    one by one: integer and merged products, and doing repeated or foreseeable work once. `tally` counts what was fused.
    """
    inference = infer(program, opaque)
    weights = {id(inference.facts[param.name]) for param in program.params}
    return _fuse(inference, opaque, direct, weights, Counter() if tally is None else tally)


def _fuse(
    inference: Inference, opaque: Collection[str], direct: bool, weights: set[int], tally: Counter[str]
) -> Program:
    """A sub-program's argument is a weight if its fact is the very object that a parameter or a constant has."""
    constants = (name for op in inference.program.ops if op.kind == "constant" for name in op.outputs if name)
    weights = weights | {id(inference.facts[name]) for name in constants if "constant" not in opaque}

    def with_fused_subprograms(op: Op) -> Op:
        runs_directly = direct and op.kind != "run_program_grad"
        names = [name for name, value in op.attrs.items() if isinstance(value, Program)]
        inner = {name: _fuse(inference.inner(op, name), opaque, runs_directly, weights, tally) for name in names}
        return replace(op, attrs={**op.attrs, **inner}) if inner else op

    fixed = {name for name in inference.program.arguments if id(inference.facts[name]) in weights}
    graph = Graph(inference, opaque, fixed, tally)
    tidy(graph, with_fused_subprograms, direct)
    if direct:
        use_integer_products(graph)
        use_block_products(graph)
    apply_fusions(graph, (*_FUSIONS, *decoders.FUSIONS) if direct else _FUSIONS)
    if direct:
        decoders.share_heads(graph)
        merge_siblings(graph)
    return graph.finish()
