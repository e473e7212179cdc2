"""Every lowering against the results that real Paddle gave. tools/check adds the compiled executor."""

import numpy as np
import pytest

import graphrt
from graphrt import native
from graphrt.convert.paddle.importer import open_source
from graphrt.convert.paddle.registry import PADDLE_LOWERINGS
from graphrt.runtime.profile import profile
from tests.convert.paddle.files import arrays, pir_op, write_pir
from tools.check.paddle_ops import recorded
from tools.check.paddle_ops.compare import problems

# Paddle's CPU builds do not export these. Each shares its lowering with an op that has a case.
UNRECORDED = {
    "legacy": {"assert"},
    "pir": {
        *("assign_array", "empty_like", "fake_channel_wise_quantize_abs_max", "fast_rms_norm", "fused_rms_norm_ext"),
        *("moving_average_abs_max_scale", "sync_batch_norm"),
    },
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return {folder.name: folder for folder in recorded.cases(tmp_path_factory.mktemp("recorded"))}


@pytest.mark.parametrize("name", recorded.names())
def test_a_recorded_case_matches_paddle(name, cases):
    assert problems(cases[name], "direct") == []


def test_every_lowering_has_a_recorded_case(cases):
    graphs = [open_source(folder).graph for folder in cases.values()]
    seen = {(graph.format, node.type) for graph in graphs for node in graph.block.walk()}
    functions = {
        (format_, op): item.function for format_, table in PADDLE_LOWERINGS.items() for op, item in table.items()
    }
    missing = {
        format_: {op for op in table if (format_, op) not in seen} for format_, table in PADDLE_LOWERINGS.items()
    }
    assert missing == UNRECORDED, "Add a case to tools/check/paddle_ops/cases, and run that check with --keep."
    assert {functions[key] for key in seen & functions.keys()} == set(functions.values())


@pytest.mark.parametrize("name", ["quantized_linear_legacy", "quantization_pir"])
def test_int8_numbers_go_through_dequantize(name, cases):
    assert "dequantize" in {op.kind for op in graphrt.load(cases[name]).program.ops}


@pytest.mark.skipif(not native.kernels, reason="It needs the native kernels.")
def test_int8_layers_run_on_the_integer_kernels(cases):
    model = graphrt.load(source := cases["quantized_linear_legacy"], "cpu")
    rows = profile(model.program, model.params, model._options, arrays(source / "io_0.npz", "in"), 1).rows
    products = [row.kind.partition("+")[0] for row in rows if "integer" in row.kind and "NumPy" not in row.kind]
    assert sorted(products) == ["integer_conv", "integer_matmul"]


def test_int8_weights_that_are_declared_as_floats_are_written_back_exactly(cases, tmp_path):
    source = cases["quantized_linear_legacy"]
    params = graphrt.load(source).params
    assert params["conv2d_0.w_0"].dtype == np.int8
    graphrt.export_weights(params, source, tmp_path / "copy")
    assert (tmp_path / "copy" / "model.pdiparams").read_bytes() == (source / "model.pdiparams").read_bytes()


def test_counts_of_boxes_that_do_not_add_up_are_an_error(cases):
    inputs = arrays(cases["suppression_pir"] / "io_0.npz", "in") | {"x4": np.int32([12, 17])}
    with pytest.raises(graphrt.GraphrtError, match=r"\[12, 17\] boxes, but there are 30"):
        graphrt.load(cases["suppression_pir"]).run(inputs)


def test_rms_norm_also_gives_the_inverse_of_the_root_mean_square(tmp_path):
    ops = [pir_op("rms_norm", [1, 0], [2, 3], shape=(1,), normalized_shape=[2], epsilon=0.5)]
    got = graphrt.load(write_pir(tmp_path / "m.json", ops, 3)).run({"x": np.float32([3, 4])})["y"]
    np.testing.assert_allclose(got, [13**-0.5], rtol=1e-6)
