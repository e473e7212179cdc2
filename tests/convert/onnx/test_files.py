"""ONNX files as exporters write them, and as they should not be."""

import os
import random
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import graphrt
from graphrt import GraphrtError, onnx_backend
from graphrt.convert.onnx import import_onnx, survey, wire
from tests.convert.onnx.graphs import assert_runs_as_onnxruntime, normal, parsed

RARE = ("int16", "uint64", "complex64", "complex128", "float8_e4m3fn", "float4_e2m1fn")
W, B, FEED = normal(3, 2048), normal(2048), {"x": normal(2, 3)}


def linear():
    return parsed("g (float[n, 3] x) => (float[n, 2048] y) { h = MatMul (x, w)  y = Add (h, b) }", w=W, b=B)


def save_external(model, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, **{"location": "weights.bin", **options})
    return path


def relocate(path, **entries):
    """Change the external data entries of the first initializer."""
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(model.SerializeToString())
    return path


def assert_is_linear(source):
    np.testing.assert_allclose(graphrt.load(source).run(FEED)["y"], FEED["x"] @ W + B, atol=1e-5)


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_is_found_beside_the_model(tmp_path, one_file):
    assert_is_linear(save_external(linear(), tmp_path / "a é" / "m.onnx", all_tensors_to_one_file=one_file))


def test_external_data_may_lie_past_4_gib_in_a_subfolder_named_as_on_windows(tmp_path):
    path = relocate(save_external(linear(), tmp_path / "m.onnx"), location="sub\\far.bin", offset=2**32 + 1)
    (tmp_path / "sub").mkdir()
    with (tmp_path / "sub" / "far.bin").open("wb") as file:
        file.seek(2**32 + 1)
        file.write(W.tobytes())
    assert_is_linear(path)


@pytest.mark.posix
@pytest.mark.parametrize("shared_store", [False, True])
def test_external_data_may_be_behind_the_links_of_a_hugging_face_cache(tmp_path, shared_store):
    repository = tmp_path / "models--a--b"
    path = save_external(linear(), repository / "snapshots" / "0" / "onnx" / "m.onnx")
    for index, link in enumerate(list(path.parent.iterdir())):
        for target in [repository / "blobs" / str(index)] + [tmp_path / "blobs" / str(index) / "x"] * shared_store:
            target.parent.mkdir(parents=True, exist_ok=True)
            link.rename(target)
            link.symlink_to(os.path.relpath(target, link.parent))
            link = target
    assert_is_linear(path)


@pytest.mark.posix
@pytest.mark.parametrize(
    "location", ["../other.bin", "sub/../../other.bin", "..\\other.bin", "{}", "C:\\w", "", "link"]
)
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    (other := tmp_path / "other.bin").write_bytes(W.tobytes())
    path = relocate(save_external(linear(), tmp_path / "model" / "m.onnx"), location=location.format(other))
    (path.parent / "link").symlink_to(other)
    with pytest.raises(GraphrtError, match="(inside|outside) the model's folder"):
        graphrt.load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Keep 'weights.bin' beside"), (bytes(100), "cut short"), (b"version https://git-lfs.", "Git LFS pointer")],
)
def test_a_bad_weights_file_is_named(tmp_path, content, message):
    path = save_external(linear(), tmp_path / "m.onnx")
    (tmp_path / "weights.bin").unlink()
    if content:
        (tmp_path / "weights.bin").write_bytes(content)
    with pytest.raises(GraphrtError, match=f"m.onnx.*{message}"):
        graphrt.load(path)


def test_a_proto_needs_its_external_data_loaded(tmp_path):
    path = save_external(linear(), tmp_path / "m.onnx")
    assert_is_linear(onnx.load(path))
    with pytest.raises(GraphrtError, match="Pass the model's path"):
        graphrt.load(onnx.load(path, load_external_data=False))


def test_large_tensors_go_from_the_file_straight_to_their_arrays(tmp_path):
    weights = {"w": normal(512, 512), "c": normal(512, 512), "inner": normal(512, 512)}
    source = parsed(
        """g (float[512] x, bool go) => (y) {
            c = Constant <value = float {0}> ()
            y = If (go) <then_branch = a () => (t) { t = MatMul (x, inner) },
                else_branch = b () => (t) { t = Add (c, w) }>
        }""",
        w=weights["w"],
    )
    source.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(weights["c"]))
    source.graph.node[1].attribute[0].g.initializer.append(numpy_helper.from_array(weights["inner"], "inner"))
    onnx.save(source, path := tmp_path / "m.onnx")
    with path.open("rb") as file:
        assert wire.parse(file, path.stat().st_size).graph.initializer[0].raw_data.length == 2**20
    program, params = import_onnx(path)
    assert program == import_onnx(source)[0]
    np.testing.assert_equal(params, weights)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int8", "uint32", "bool", "int4", "uint2", *RARE])
@pytest.mark.parametrize("raw", [False, True])
def test_tensors_are_read_from_raw_and_typed_fields(dtype, raw):
    values = np.array([1, 0, -3, 2, -1]).astype(dtype)
    source = parsed("g () => (y) { y = Identity (w) }", opset=25)
    code = helper.np_dtype_to_tensor_dtype(values.dtype)
    source.graph.initializer.append(
        numpy_helper.from_array(values, "w") if raw else helper.make_tensor("w", code, [5], values)
    )
    np.testing.assert_array_equal(graphrt.load(source).run({})["y"], values, strict=True)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer(indices):
    source = parsed("g (float[2, 3] x) => (y) { y = Add (x, w) }")
    values, at = numpy_helper.from_array(normal(2), "w"), numpy_helper.from_array(np.array(indices))
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, at, [2, 3]))
    assert_runs_as_onnxruntime(source, FEED)


def test_local_functions_nest_and_pass_on_attributes_and_omitted_inputs():
    source = parsed("""g (float[n, 3] x) => (y) <float low = {-0.2}> {
            t = local.outer <slope = 0.5> (x)
            y = local.inner (t, low)
        }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        outer <slope> (x) => (y) { t = local.inner <alpha: float = @slope> (x, "")  y = Add (t, x) }
        <domain: "local", opset_import: ["": 21]>
        inner <alpha: float = 0.3> (x, low) => (y) {
            w = Constant <value = float[3] {1, 2, 3}> ()
            t = LeakyRelu <alpha: float = @alpha> (x)
            u = Mul (t, w)
            y = Clip (u, low)
        }""")
    assert len(assert_runs_as_onnxruntime(source, FEED).trainable) == 1  # Both calls share the tensor.


def test_nodes_may_be_unsorted_also_for_what_a_subgraph_reads():
    source = parsed("""g (float[n, 3] x, bool go) => (y) {
        y = If (go) <then_branch = a () => (t) { t = Neg (u)  u = Exp (late) },
            else_branch = b () => (t) { t = Abs (x) }>
        late = Relu (x)
    }""")
    got = graphrt.load(source).run({**FEED, "go": True})["y"]
    np.testing.assert_allclose(got, -np.exp(np.maximum(FEED["x"], 0)), rtol=1e-6)


@pytest.mark.parametrize("name", ["%5", "a/b:0 重み é\n\0", " ", "../w"])
@pytest.mark.parametrize("replaced", ["x", "w", "h", "y"])
def test_any_name_survives_conversion_and_saving(tmp_path, name, replaced):
    source, names = linear(), {**{key: key for key in "xwhyb"}, replaced: name}
    for item in (*source.graph.input, *source.graph.output, *source.graph.initializer):
        item.name = names[item.name]
    for node in source.graph.node:
        node.input[:], node.output[:] = map(names.get, list(node.input)), map(names.get, list(node.output))
    graphrt.load(source).save(tmp_path / "m.grt")
    model = graphrt.load(tmp_path / "m.grt")
    assert set(model.params) == {names["w"], "b"}
    assert [op.outputs for op in model.program.ops] == [(names["h"],), (names["y"],)]
    assert (model.program.inputs[0].name, model.program.outputs[0].name) == (names["x"], names["y"])


@pytest.mark.parametrize("dim", [-1, "?", "-1", "", "None", "unk", "n"])
def test_a_dim_without_a_size_takes_any_and_declared_outputs_may_be_wrong(dim):
    source = parsed("g (float[1, 1] x) => (float[7] y) { y = Neg (x) }")
    source.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, [dim, dim]))
    source.graph.value_info.append(helper.make_tensor_value_info("y", TensorProto.INT64, [9]))
    np.testing.assert_array_equal(graphrt.load(source).run(FEED)["y"], -FEED["x"], strict=True)


def test_an_output_may_be_an_input_or_an_initializer():
    source = parsed("g (float[n, 3] x, float unused) => (float[n, 3] x, float[2048] b, y) { y = Identity (x) }", b=B)
    assert_runs_as_onnxruntime(source, {**FEED, "unused": normal(1).reshape(())})


def test_initializers_listed_as_inputs_are_defaults():
    source = parsed(
        "g (float[n, 3] x, float[3] w, int64[k] dims) => (y) { h = Mul (x, w)  y = Reshape (h, dims) }",
        w=normal(3),
        dims=[-1],
    )
    model = assert_runs_as_onnxruntime(source, FEED, {**FEED, "w": normal(3)}, {**FEED, "dims": np.array([3, 2])})
    assert ([item.name for item in model.program.inputs], model.trainable) == (["x"], ["w"])
    np.testing.assert_array_equal(onnx_backend.run_model(source, [FEED["x"]])[0], model.run(FEED)["y"])


def test_the_backend_says_which_devices_there_are():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA:99")


def test_all_unsupported_ops_are_reported_at_once_with_counts():
    source = parsed("""g (float[2] x, bool go) => (y) {
            a = Foo (x)  b = com.example.Bar (a)  c = local.f (b)
            y = If (go) <then_branch = p () => (t) { t = Foo (c) }, else_branch = q () => (t) { t = Foo (x) }>
        }
        <domain: "local", opset_import: ["": 21]> f (x) => (y) { y = Baz (x, x) }""")
    with pytest.raises(GraphrtError, match=r"Foo \(3\), com.example.Bar \(1\), Baz \(1\)"):
        graphrt.load(source)


def calls(depth, width):
    """Functions that each call the next one `width` times."""
    bodies = [" ".join(f"v{k + 1} = local.f{level + 1} (v{k})" for k in range(width)) for level in range(depth)]
    bodies.append(f"v{width} = Neg (v0)")
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    functions = [f"{header} f{level} (v0) => (v{width}) {{ {body} }}" for level, body in enumerate(bodies)]
    return "g (float[2] x) => (y) { y = local.f0 (x) }" + "\n".join(functions)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[2] x) => (y) { y = Add (x, z)  z = Neg (y) }", "has a cycle"),
        ("g (float[2] x) => (y) { y = Add (x, z) }", "reads 'z', which no input"),
        ("g (float[2] x) => (z) { y = Neg (x) }", "An output reads 'z'"),
        ("g (float[2] x) => (y) { y = Neg (x)  y = Abs (x) }", "defined twice"),
        ("g (float[2] x) => (y) { y = Add (x) }", "lacks input 1"),
        ("g (float[2] x) => (y, z) { y, z = Neg (x) }", "output 1"),
        ("g (float[2] x) => () { y = Neg (x) }", "no graph with outputs"),
        ("g (map(int64, map(int64, float)) x) => (y) { y = Identity (x) }", "map_type is not supported"),
        ("g () => (y) <float[3] w = {1, 2}> { y = Neg (w) }", "Tensor 'w'"),
        ("g () => (y) <float[100000, 100000] w = {1, 2}> { y = Neg (w) }", "Tensor 'w'"),
        (calls(3, 1).replace("Neg", "local.f1"), "calls itself"),
        (calls(40, 2), "more than 1,000,000 nodes"),
        (calls(2000, 1), "nested more than 64 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_graph_is_refused(text, message):
    with pytest.raises(GraphrtError, match=message):
        graphrt.load(parsed(text))


def test_a_declared_size_is_not_allocated_before_it_is_checked():
    source = linear()
    source.graph.initializer[0].dims[:] = [2**15, 2**15]
    tracemalloc.start()
    with pytest.raises(GraphrtError, match="It holds 24,576 bytes"):
        graphrt.load(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**26


def test_a_file_of_countless_tiny_messages_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(wire, "MAX_MESSAGES", 1000)
    source = linear()
    source.graph.node.extend([onnx.NodeProto()] * 10000)
    onnx.save(source, tmp_path / "m.onnx")
    with pytest.raises(GraphrtError, match="more than 1,000 nodes, values and attributes"):
        graphrt.load(tmp_path / "m.onnx")


def test_a_long_unsorted_chain_needs_no_recursion():
    source = parsed("g (float[2] v0) => (v5000) {}")
    source.graph.node.extend(helper.make_node("Neg", [f"v{n}"], [f"v{n + 1}"]) for n in reversed(range(5000)))
    assert [op.outputs[0] for op in import_onnx(source)[0].ops] == [f"v{n + 1}" for n in range(5000)]


def test_functions_may_nest_up_to_the_limit():
    assert graphrt.load(parsed(calls(survey.MAX_DEPTH - 1, 1))).run({"x": [1, 2]})["y"].tolist() == [-1, -2]


def test_every_truncation_is_refused(tmp_path):
    data = linear().SerializeToString()
    opsets = len(onnx.ModelProto(opset_import=[helper.make_opsetid("local", 1)]).SerializeToString())
    for size in (*range(100), *range(100, len(data), 997), *range(len(data) - 70, len(data))):
        if size != len(data) - opsets:  # Only the import of a domain that no node uses is missing then.
            (tmp_path / "m.onnx").write_bytes(data[:size])
            with pytest.raises(GraphrtError, match=r"m\.onnx"):
                graphrt.load(tmp_path / "m.onnx")


def test_changed_bytes_give_a_program_or_a_graphrt_error(tmp_path):
    source = parsed("""g (float[n, 3] x, bool go) => (y) <float[3] w = {1, 2, 3}, int64[1] dims = {-1}> {
            a = local.f <alpha = 0.5> (x)  b = Cast <to = 1> (a)  c = Constant <value_ints = [0]> ()  d = Squeeze (b, c)
            y = If (go) <then_branch = p () => (t) { t = Mul (d, w) },
                else_branch = q () => (t) { t = Reshape (x, dims) }>
        }
        <domain: "local", opset_import: ["": 21]> f <alpha> (x) => (y) { y = Elu <alpha: float = @alpha> (x) }""")
    data, rng, refused = source.SerializeToString(), random.Random(0), 0
    for index in range(len(data)):
        for byte in (0xFF, data[index] ^ 1 << rng.randrange(7)):
            (tmp_path / "m.onnx").write_bytes(data[:index] + bytes([byte]) + data[index + 1 :])
            try:
                import_onnx(tmp_path / "m.onnx")
            except GraphrtError:
                refused += 1
    assert refused > len(data)
