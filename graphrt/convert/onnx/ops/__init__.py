"""Each ONNX op's reader and writer, side by side, a family a file. A family is imported when a model first needs it.

A reader is `function(node, *inputs, **attributes)`. Its signature is the schema: an input or attribute that it does
not take is refused by name. It adds ops to `node.b`, and returns the value of each output of the node. An input is a
value, or None where the node omits it. An attribute arrives as an int, a float, a str, a NumPy array, a GraphProto or
a tuple of those, and is checked against its annotation. Readers see no shapes and no dtypes: what depends on them is
the kernel's job.

A writer is `function(g, *operands, **attributes)`, with the signature of its op. It adds ONNX nodes with `g.node`, or
other ops of ours, and returns the value of each result. An attribute that it does not take is refused unless it has
its default value. It may also take `outputs`, the number of results that are wanted, and `kind`. What nothing reads is
dropped afterwards.

    @lowers("LeakyRelu")
    def read_leaky_relu(node: Node, x: str, *, alpha: float = 0.01) -> str:
        return node.b.op("leaky_relu", x, alpha=alpha)

    @writes("leaky_relu")
    def write_leaky_relu(g: Writer, x: Value, *, alpha: float) -> Value:
        return g.node("LeakyRelu", x, alpha=alpha)

Reading a model imports nothing of `writer/`. So a writer imports what it needs from there, or from another family,
inside its function.
"""

from typing import TYPE_CHECKING

from graphrt.convert.onnx.registry import Node, lowers, writes

if TYPE_CHECKING:
    from graphrt.convert.onnx.writer.flow import Writer
    from graphrt.convert.onnx.writer.values import Value
else:
    Writer = Value = object

__all__ = ["Node", "Value", "Writer", "lowers", "writes"]
