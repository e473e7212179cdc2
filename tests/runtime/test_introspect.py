import numpy as np

import graphrt
from graphrt.runtime.devices import resolve
from graphrt.runtime.introspect import describe
from graphrt.runtime.plan import Options
from graphrt.runtime.profile import profile


def program():
    b = graphrt.Builder()
    x, w = b.input("x", ["batch", "length", 64], "float32"), b.param("w", [64, 256], "float32")
    b.origin = 'the "product"'
    y = b.op("matmul", x, w, name="y")
    b.origin = "rows"
    b.output("rows", b.op("reshape", y, [-1, 256], name="rows"))
    b.origin = "hits"
    b.output("hits", b.op("nonzero", x, name="hits"))
    return b.build()


def test_types_keep_the_names_of_dynamic_dims():
    types = {name: str(type_) for name, type_ in describe(program()).types.items()}
    assert (types["y"], types["rows"]) == ("float32[batch, length, 256]", "float32[?, 256]")
    assert types["hits"] == "int64[3, ?]"
    assert describe(program(), {"x": (2, 5, 64)}).types["rows"].shape == (10, 256)


def test_a_users_op_is_traced_where_the_shapes_are_given(registries):
    graphrt.op(name="halve")(lambda x: x[::2])
    b = graphrt.Builder()
    b.output("y", b.op("neg", b.op("halve", b.input("x", ["n"], "float32")), name="y"))
    assert "y" not in describe(b.build()).types
    assert str(describe(b.build(), {"x": (6,)}).types["y"]) == "float32[3]"


def test_the_profile_uses_the_models_own_names():
    inputs, params = {"x": np.zeros((4, 64, 64))}, {"w": np.ones((64, 256))}
    result = profile(program(), params, Options(resolve("cpu")), inputs, runs=2)
    assert ('the "product"', "matmul") in [row[:2] for row in result.rows if row.seconds > 0]


def test_the_profile_charges_a_product_of_narrow_weights_to_the_product():
    b = graphrt.Builder()
    x, w = b.input("x", [4, 512], "float32"), b.param("w", [512, 256], "float16")
    b.output("y", b.op("relu", b.op("matmul", x, b.op("cast", w, dtype="float32"))))
    inputs, params = {"x": np.zeros((4, 512), np.float32)}, {"w": np.ones((512, 256), np.float16)}
    result = profile(b.build(), params, Options(resolve("cpu"), executor="direct"), inputs, runs=1)
    assert [row.kind for row in result.rows if row.flops] == ["matmul+relu"]
