"""Take the work that depends only on parameters out of a program, so that it can be done once."""

from graphrt.ir import Input, Output, Program, TensorType
from graphrt.ir.graph import Graph
from graphrt.ir.schema import READ, operands_in
from graphrt.passes.prune import prune


def hoist(program: Program) -> tuple[Program, Program]:
    """Split into (prepare, main): `prepare` maps parameters to values that `main` takes as further inputs.

    A pure op whose operands come only from parameters and constants gives the same result on every run. Ops on
    constants and on shapes stay in both halves, where they fold.
    """
    g = Graph(program)
    weights, main = set(g.weights), []
    hoisted: list[str] = []
    for node in g.nodes:
        results = [name for name in node.outputs if name and name in g.fixed]
        if results and not weights.isdisjoint(operands_in(node, *READ)):
            weights.update(results)
            if not (node.signature.reshapes or node.kind == "expand"):  # Those are free, and hoisting would copy.
                hoisted += results
                continue
        main.append(node.op)
    inputs = program.inputs + tuple(Input(name, TensorType()) for name in hoisted)
    rest = prune(Program(inputs, program.params, tuple(main), program.outputs))
    used = set(rest.arguments)
    pure = tuple(op for op in program.ops if not g.fixed.isdisjoint(filter(None, op.outputs)))
    outputs = tuple(Output(name, name) for name in hoisted if name in used)
    return prune(Program((), program.params, pure, outputs)), rest
