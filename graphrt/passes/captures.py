"""Show a sub-program its weights, so that the direct executor packs them once. This runs ahead of the other passes."""

from dataclasses import replace

from graphrt.ir import Input, Op, Program, TensorType
from graphrt.ir.graph import Graph, Node
from graphrt.ir.schema import first_passed_on


def free_loops(g: Graph) -> None:
    g.apply(_unchanged_state, "loop")
    g.apply(_product_of_rows, "loop")


def pass_codes(g: Graph) -> None:
    g.apply(_codes_for_floats, "if", "loop", "scan")


def _unchanged_state(g: Graph, loop: Node) -> list[str] | None:
    """TensorFlow carries the weights from step to step. A state that the body only hands on is no state."""
    body, count = loop.attr("body"), loop.attr("carried")
    if body.params or len(body.inputs) != len(loop.inputs) or not count < len(body.outputs):
        return None
    same = [2 + at for at in range(count) if body.outputs[1 + at].value == body.inputs[2 + at].name]
    if not same:
        return None
    order = [at for at in range(len(loop.inputs)) if at not in same] + same
    outputs = tuple(output for at, output in enumerate(body.outputs, 1) if at not in same)
    body = replace(body, inputs=tuple(body.inputs[at] for at in order), outputs=outputs)
    operands = (loop.inputs[at] for at in order)
    results = iter(g.ops("loop", *operands, outputs=len(outputs) - 1, body=body, carried=count - len(same)))
    return [loop.inputs[at] if at in same else next(results) for at in range(2, len(outputs) + len(same) + 1)]


def _product_of_rows(g: Graph, loop: Node) -> tuple[str, ...] | None:
    """A recurrent layer multiplies a row of its input in each step. One product for all reads the weights once."""
    inner, first = Graph(loop.attr("body"), g.held), first_passed_on(loop.op)
    if inner.params or len(inner.program.inputs) != len(loop.inputs):
        return None
    outside = dict(zip(inner.program.arguments[first:], loop.inputs[first:], strict=True))
    counters, products = _counters(inner, loop.attr("carried")), []

    def hoisted(inner: Graph, node: Node) -> str | None:
        row, w = inner.sole(node.inputs[0], "gather"), outside.get(node.inputs[1])
        if not (row and w and row.inputs[1] in counters and row.attr("axis") == 0 and not node.attr("transpose_a")):
            return None
        rows = outside.get(row.inputs[0], "")
        if rows in g.fixed or w not in g.fixed or g.rank(w) != 2 or (g.rank(rows) or 0) < 2:
            return None
        products.append(g.op("matmul", rows, w, **node.attrs))
        return inner.again(row, {0: inner.input(inner.fresh())})[0]

    if not inner.apply(hoisted, "matmul"):
        return None
    return g.ops("loop", *loop.inputs, *products, outputs=len(loop.outputs), **{**loop.attrs, "body": inner.finish()})


def _counters(body: Graph, carried: int) -> set[str]:
    """The number of the step, and each state to which a step adds 1."""
    step, _, *states = body.program.arguments[: 2 + carried]
    adds = (body.producer(output.value, "add") for output in body.program.outputs[1:])
    pairs = zip(states, adds, strict=False)
    return {step, *(n for n, add in pairs if add and add.inputs[0] == n and body.facts[add.inputs[1]].values == (1,))}


def _codes_for_floats(g: Graph, node: Node) -> tuple[str, ...] | None:
    """Pass on the int8 codes and the scales of a weight, and let the sub-programs scale them."""
    programs = {name: value for name, value in node.attrs.items() if isinstance(value, Program)}
    first = first_passed_on(node.op)
    steps = enumerate((g.producer(name, "mul", "div") for name in node.inputs[first:]), first)
    scaled = {at: step for at, step in steps if step and step.outputs[0] in g.fixed and _codes(g, step)}
    if not scaled or any(program.params for program in programs.values()):
        return None
    operands = [_codes(g, scaled[at]) if at in scaled else name for at, name in enumerate(node.inputs)]
    changed = {name: _scaling(program, scaled, len(operands)) for name, program in programs.items()}
    scales = (step.inputs[1] for step in scaled.values())
    return g.ops(node.kind, *operands, *scales, outputs=len(node.outputs), **{**node.attrs, **changed})


def _codes(g: Graph, step: Node) -> str:
    cast = g.producer(step.inputs[0], "cast")
    fits = cast and (g.facts[cast.inputs[0]].dtype, cast.attrs["dtype"]) == ("int8", "float32")
    return cast.inputs[0] if cast and fits else ""


def _scaling(program: Program, scaled: dict[int, Node], operands: int) -> Program:
    """`program` with codes for those of the op's operands, and their scales after its last argument."""
    names, inputs, ops = Graph(program), list(program.inputs), []
    for at, step in scaled.items():
        codes, scales, floats = (names.fresh() for _ in range(3))
        weights = program.inputs[at - operands].name
        inputs[len(program.inputs) + at - operands] = Input(codes, TensorType())
        inputs.append(Input(scales, TensorType()))
        ops.append(Op("cast", (codes,), (floats,), {"dtype": "float32"}, step.origin))
        ops.append(Op(step.kind, (floats, scales), (weights,), step.attrs, step.origin))
    return replace(program, inputs=tuple(inputs), ops=(*ops, *program.ops))
