"""Each use is made of the real onnxruntime and of ours, and both must give the same result or the same exception."""

import copy
import pickle
import queue

import numpy as np
import onnx
import onnxruntime as real
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as real_exceptions

import graphrt
import graphrt.onnxruntime as ours
from graphrt import native

X, K = np.array([[1, -2]], np.float32), np.array(3)
PAIR = "g(float[N,2] x, int64 k) => (float[N,2] y, int64 z) {y = Relu(x) z = Neg(k)}"
WEIGHTED = "g(float[N,2] x) => (float[N,2] y) <float[2,2] w = {1,2,3,4}> {y = MatMul(x, w)}"
OVERRIDABLE = "g(float[2] x, float[2] b = {1,2}) => (float[2] y) {y = Add(x, b)}"
CONTAINERS = (
    "g(seq(float[N]) s, optional(float[2]) o) => (seq(float[N]) t, optional(float[2]) p) {t=Identity(s) p=Identity(o)}"
)
STRINGS = "g(string[N] x) => (string[N] y) {y = Identity(x)}"
MAPS = """g(map(string, float) x) => (seq(map(int64, float)) y) {
    row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)
    y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 5]>(row)
}"""


def proto(graph):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]> {graph}')


def session(ort, graph=PAIR, options=None, **arguments):
    return ort.InferenceSession(proto(graph).SerializeToString(), options, **arguments)


def plain(value):
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tolist(), value.flags.writeable
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


def same(use):
    assert plain(use(ours)) == plain(use(real))


def same_failure(use):
    with pytest.raises(Exception) as expected:
        use(real)
    name = expected.type.__name__
    with pytest.raises(getattr(ours, name) if hasattr(real_exceptions, name) else expected.type) as got:
        use(ours)
    assert isinstance(got.value, graphrt.GraphrtError)
    assert str(pickle.loads(pickle.dumps(got.value))) == str(got.value)


def described(opened):
    lists = opened.get_inputs(), opened.get_outputs(), opened.get_overridable_initializers()
    return [[(item.name, item.type, item.shape) for item in items] for items in lists]


@pytest.mark.parametrize(
    "graph",
    [
        PAIR,
        OVERRIDABLE,
        CONTAINERS,
        STRINGS,
        MAPS,
        "g(float[N,2] x) => (float[?,?] a, float[] b, float[3,5] c, float[A,B] d) "
        "{a = Neg(x) b = Abs(x) c = Relu(x) d = Exp(x)}",
        "g(float[N,N] x, double[] any, float16[?,3] h, bool b, uint8[0] u) => (float[N,N] y) {y = Neg(x)}",
    ],
)
def test_names_types_and_shapes(graph):
    same(lambda ort: described(session(ort, graph)))


def test_without_optimisation_a_computed_dim_keeps_its_name():
    graph = """g(float[N,32] x) => (float[N,R,8] y, float[A,B] z)
    <int64[1] a = {0}, int64[1] b = {1}, int64[2] c = {-1, 8}>
    {shape = Shape(x) front = Slice(shape, a, b) to = Concat<axis = 0>(front, c) y = Reshape(x, to) z = Neg(x)}"""

    def use(ort):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return described(session(ort, graph, options))

    same(use)


def test_a_placeholder_stays_a_string_even_in_a_grt(tmp_path):
    model = proto("g(float[?,3,H,W] x) => (float[?,3,H,W] y) {y = Neg(x)}")
    for value in (model.graph.input[0], model.graph.output[0]):
        for dim in value.type.tensor_type.shape.dim[2:]:
            dim.dim_param = "?"
    graphrt.load(model).save(tmp_path / "m.grt")
    expected = described(real.InferenceSession(model.SerializeToString()))
    assert expected[0][0][2] == [None, 3, "?", "?"]
    assert described(ours.InferenceSession(model.SerializeToString())) == expected
    assert described(ours.InferenceSession(tmp_path / "m.grt")) == expected


@pytest.mark.parametrize("filled", [False, True])
def test_metadata(filled):
    model = proto(PAIR)
    if filled:
        model.producer_name, model.domain, model.doc_string, model.model_version = "me", "org.x", "Text.", 7
        model.graph.doc_string = "More."
        onnx.helper.set_model_props(model, {"character": "a\n字"})
    fields = [name for name in dir(real.ModelMetadata) if not name.startswith("_")]
    same(lambda ort: [getattr(ort.InferenceSession(model.SerializeToString()).get_modelmeta(), f) for f in fields])


@pytest.mark.parametrize("names", [None, [], ["z"], ("z", "y"), ["y", "y"]])
def test_output_names(names):
    same(lambda ort: session(ort).run(names, {"x": X, "k": K}))


@pytest.mark.parametrize(
    "feed",
    [
        {"k": np.array([3])},
        {"k": np.ones((3, 2), np.longlong)},
        {"k": [1.5]},
        {"x": [[1, 2]]},
        {"absent": None},
        {"x": [np.ones(2)]},
        {"x": np.zeros((0, 2), np.float32)},
        {"x": np.arange(8, dtype=np.float32).reshape(2, 4).T[::-1]},
    ],
)
def test_what_is_taken(feed):
    same(lambda ort: session(ort).run(None, {"x": X, "k": K} | feed))


@pytest.mark.parametrize(
    "feed", [{"k": 3}, {"k": np.int64(3)}, {"k": K.astype("int32")}, {"x": X.astype(float)}, {"x": X[0]}, {"x": X.T}]
)
def test_what_is_not_taken(feed):
    same_failure(lambda ort: session(ort).run(None, {"x": X, "k": K} | feed))


def test_overrides_sequences_and_optionals():
    same(
        lambda ort: [session(ort, OVERRIDABLE).run(None, {"x": X[0]} | more) for more in ({}, {"b": X[0]}, {"b": None})]
    )
    feeds = {}, {"o": None}, {"o": X[0]}
    same(lambda ort: [session(ort, CONTAINERS).run(None, {"s": [X[0], X[0, :1]]} | more) for more in feeds])


@pytest.mark.parametrize(
    "texts", [["a", "é"], np.array(["a", "é"]), np.array([b"a", 1, None, np.nan], object), [1, 2.5], []]
)
def test_strings(texts):
    same(lambda ort: session(ort, STRINGS).run(None, {"x": texts}))


def test_maps():
    same(lambda ort: session(ort, MAPS).run(None, {"x": {"b": 2, "unknown": 1.5}}))


def stopped(ort):
    options = ort.RunOptions()
    options.terminate = True
    session(ort).run(None, {"x": X, "k": K}, options)


@pytest.mark.parametrize(
    "use",
    [
        lambda ort: session(ort).run(["y"], {"x": X}),
        lambda ort: session(ort).run(None, {"x": X, "k": K, "other": K}),
        lambda ort: session(ort).run(None, {"x": None, "k": K}),
        lambda ort: session(ort).run(["x"], {"x": X, "k": K}),
        lambda ort: session(ort).run("y", {"x": X, "k": K}),
        lambda ort: session(ort, "g(float[N] a, float[M] b) => (float[] y) {y = Add(a, b)}").run(
            None, {"a": [1, 2], "b": [1, 2, 3]}
        ),
        lambda ort: session(ort, "g(float[N] a, int64[M] i) => (float[] y) {y = Gather(a, i)}").run(
            None, {"a": [1], "i": [5]}
        ),
        lambda ort: session(ort, "g(float[N] x) => (float[] y) {y = Unheard(x)}"),
        lambda ort: ort.InferenceSession("missing.onnx"),
        lambda ort: ort.InferenceSession(__file__),
        lambda ort: ort.InferenceSession(proto(PAIR).SerializeToString()[:-20]),
        lambda ort: ort.InferenceSession(3),
        lambda ort: ort.SessionOptions().get_session_config_entry("unset"),
        lambda ort: session(ort, STRINGS).run(None, {"x": np.array([1])}),
        lambda ort: session(ort, WEIGHTED).run(None, {"x": X.astype(object)}),
        lambda ort: session(ort, MAPS).run(None, {"x": X}),
        stopped,
    ],
)
def test_failures_have_onnxruntimes_classes(use):
    same_failure(use)


def test_an_unsupported_model_is_not_reported_as_a_damaged_file(tmp_path):
    onnx.save(proto("g(float[N] x) => (float[] y) {y = Unheard(x)}"), tmp_path / "m.onnx")
    with pytest.raises(ours.InvalidGraph, match="Unheard") as error:
        ours.InferenceSession(tmp_path / "m.onnx")
    assert not isinstance(error.value, ours.InvalidProtobuf)
    (tmp_path / "m.onnx").write_bytes(proto(PAIR).SerializeToString()[:-20])
    same_failure(lambda ort: ort.InferenceSession(tmp_path / "m.onnx"))


def test_options_and_enums_start_as_onnxruntimes():
    for name in ("SessionOptions", "RunOptions"):
        theirs, mine = getattr(real, name)(), getattr(ours, name)()
        for field in dir(theirs):
            if not field.startswith("_") and not callable(value := getattr(theirs, field)):
                assert getattr(mine, field) == getattr(value, "value", value), field
        with pytest.raises(AttributeError):
            mine.intra_op_threads = 1
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        same(lambda ort, name=name: {key: int(value) for key, value in getattr(ort, name).__members__.items()})


@pytest.mark.parametrize(("count", "expected"), [(1, 1), (3, 3), (0, 0), (-1, 0), (1000, 256)])
def test_the_thread_count_reaches_the_kernels(count, expected, monkeypatch):
    seen, options = [], ours.SessionOptions()
    monkeypatch.setattr(native, "use_threads", seen.append)
    options.intra_op_num_threads = count
    session(ours, WEIGHTED, options).run(None, {"x": X})
    assert seen[-1] == expected


def test_options_that_change_results_are_honoured(tmp_path):
    weight = np.eye(2, dtype=np.float32) * 5

    def opened(ort):
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("N", 1)
        options.add_initializer("w", value := ort.OrtValue.ortvalue_from_numpy(weight))
        result = session(ort, WEIGHTED, options)
        result.kept = value
        return result

    same(lambda ort: (described(opened(ort)), opened(ort).run(None, {"x": X})))
    same_failure(lambda ort: opened(ort).run(None, {"x": weight}))
    options = ours.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    expected = session(ours, WEIGHTED, options).run(None, {"x": X})
    assert plain(real.InferenceSession(tmp_path / "saved.onnx").run(None, {"x": X})) == plain(expected)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda options: options.register_custom_ops_library("ops.so"), "ops.so"),
        (lambda options: options.add_session_config_entry("session.load_model_format", "ORT"), "load_model_format"),
        (lambda options: options.add_session_config_entry("session.disable_cpu_ep_fallback", "1"), "cpu_ep_fallback"),
        (lambda options: options.add_initializer("v", ours.OrtValue.ortvalue_from_numpy(X)), "'v'"),
        (lambda options: options.add_initializer("w", ours.OrtValue.ortvalue_from_numpy(X)), "'w'"),
        (lambda options: setattr(options, "optimized_model_filepath", "m.ort"), "m.ort"),
    ],
)
def test_or_refused_by_name(change, named):
    with pytest.raises(graphrt.GraphrtError, match=named):
        change(options := ours.SessionOptions())
        session(ours, WEIGHTED, options)


@pytest.mark.parametrize("way", ["values", "files", "folder"])
def test_external_data_for_a_model_in_memory(way, tmp_path):
    model = proto("g(float[N,2] x) => (float[] y) {p = MatMul(x, w) y = Reshape(p, to)}")
    arrays = {"w": np.float32([[1, 2], [3, 4]]), "to": np.array([2, 1])}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="data.bin", size_threshold=0)
    data = (tmp_path / "data.bin").read_bytes()

    def use(ort):
        options, values = ort.SessionOptions(), [ort.OrtValue.ortvalue_from_numpy(x) for x in arrays.values()]
        if way == "values":
            options.add_external_initializers(list(arrays), values)
        elif way == "files":
            options.add_external_initializers_from_files_in_memory(["data.bin"], [data], [len(data)])
        else:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
        return ort.InferenceSession((tmp_path / "m.onnx").read_bytes(), options).run(None, {"x": X})

    assert use(ours)[0].tolist() == [[-5], [-6]]


def test_an_op_with_a_seed_moves_on_and_each_session_starts_anew():
    def use(ort):
        noise = "g(float[N,2] x) => (float[N,2] y) {y = RandomNormalLike<seed = 1.0>(x)}"
        draws = [[plain(s.run(None, {"x": X})) for _ in "12"] for s in (session(ort, noise), session(ort, noise))]
        return draws[0] == draws[1], draws[0][0] == draws[0][1]

    same(use)


def test_a_seed_repeats_a_sessions_draws(monkeypatch):
    monkeypatch.setattr(ours.session, "_seed", None)
    ours.set_seed(0)
    noise = "g(float[N,2] x) => (float[N,2] y) {y = RandomNormalLike(x)}"
    draws = [[plain(s.run(None, {"x": X})) for _ in "12"] for s in (session(ours, noise), session(ours, noise))]
    assert draws[0] == draws[1] and draws[0][0] != draws[0][1]


@pytest.mark.filterwarnings("ignore:.*provider")
@pytest.mark.parametrize(
    "providers", [None, [], [3], "CPUExecutionProvider", [("CPUExecutionProvider", {"arena_extend_strategy": 1})]]
)
def test_providers(providers):
    same(lambda ort: ((s := session(ort, providers=providers)).get_providers(), s.get_provider_options()))


def test_a_provider_that_is_not_there_warns_and_leaves_the_cpu():
    opened = session(ours)
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider"):
        opened.set_providers(["CoreMLExecutionProvider"], [{}])
    assert opened.get_providers() == ["CPUExecutionProvider"]
    assert opened.run(["z"], {"x": X, "k": K}) == [-3]


def test_cuda_means_the_gpu(monkeypatch):
    monkeypatch.setattr(ours.providers, "get_device", lambda: "GPU")
    with pytest.raises(graphrt.GraphrtError, match="no device 'gpu:99'"):
        session(ours, providers=[("CUDAExecutionProvider", {"device_id": 99}), "CPUExecutionProvider"])
    assert session(ours, providers=["CPUExecutionProvider", "CUDAExecutionProvider"])._model.device == "cpu"


def test_run_async():
    done = queue.Queue()
    for feed in ({"x": X, "k": K}, {"x": X.T, "k": K}):
        session(ours).run_async(["z"], feed, lambda *arguments: done.put(arguments), "mine")
        results, data, failure = done.get(timeout=60)
        assert (results, data, "INVALID_ARGUMENT" in failure) == (
            ([-3], "mine", False) if feed["x"] is X else ([], "mine", True)
        )


def test_ort_values():
    def use(ort):
        value = ort.OrtValue.ortvalue_from_numpy(array := X.copy())
        value.update_inplace(X * 2)
        facts = [value.shape(), value.data_type(), value.element_type(), value.device_name(), value.is_tensor()]
        facts += [value.data_ptr() == array.ctypes.data, value.tensor_size_in_bytes(), array, np.asarray(value)]
        feed = {"x": value, "k": ort.OrtValue.ortvalue_from_numpy(K)}
        results = [item.numpy().copy() for item in session(ort).run_with_ort_values(None, feed)]
        made = [ort.OrtValue.ortvalue_from_shape_and_type([2, 0], type_).data_type() for type_ in (np.int8, 11)]
        return facts, results, session(ort).run(None, feed), made

    same(use)
    same_failure(lambda ort: ort.OrtValue.ortvalue_from_numpy(X, "cuda"))


@pytest.mark.parametrize("arguments", [("cpu", 0), ("cuda", 1), ("gpu", 2, 0x1002)])
def test_devices(arguments):
    methods = "device_id", "device_type", "device_vendor_id", "device_mem_type"
    same(lambda ort: [getattr(ort.OrtDevice.make(*arguments), name)() for name in methods])


def test_the_next_run_refills_a_bound_output():
    def use(ort):
        binding, held = (opened := session(ort, WEIGHTED)).io_binding(), []
        binding.bind_output("y")
        for x in (X, 2 * X):
            binding.bind_cpu_input("x", x)
            opened.run_with_iobinding(binding)
            held.append((binding.get_outputs()[0], binding.copy_outputs_to_cpu()))
        return [(value.numpy().copy(), copies) for value, copies in held]

    same(use)


def test_io_binding_reads_and_writes_the_callers_memory():
    def use(ort):
        opened, x, y, seen = session(ort), X.copy(), np.zeros_like(X), []
        binding = opened.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_cpu_input("k", K)
        binding.bind_output("z")
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        for _ in range(2):
            opened.run_with_iobinding(binding)
            seen.append([y.copy(), binding.copy_outputs_to_cpu(), [item.shape() for item in binding.get_outputs()]])
            x *= -3
        return seen

    same(use)


@pytest.mark.parametrize(
    "bind",
    [
        lambda ort, binding: None,
        lambda ort, binding: binding.bind_cpu_input("other", X),
        lambda ort, binding: binding.bind_output("other"),
        lambda ort, binding: binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type([3, 2], 1)),
        lambda ort, binding: binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type([1, 2], 11)),
    ],
)
def test_bad_bindings(bind):
    def use(ort):
        binding = (opened := session(ort)).io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_cpu_input("k", K)
        bind(ort, binding)
        opened.run_with_iobinding(binding)

    same_failure(use)


def test_a_subclass_can_copy_itself_by_its_path(tmp_path):
    onnx.save(proto(PAIR), tmp_path / "m.onnx")

    def use(ort):
        class Copyable(ort.InferenceSession):
            def __getstate__(self):
                return self._model_path, self._providers

            def __setstate__(self, state):
                self.__init__(state[0], providers=state[1])

        return copy.deepcopy(Copyable(tmp_path / "m.onnx")).run(None, {"x": X, "k": K})

    same(use)


def test_a_paddle_model(tmp_path):
    from tools.check.paddle_ops import recorded

    folder = recorded.unpack(recorded.names()[0], tmp_path)
    with np.load(folder / "io_0.npz") as stored:
        opened = ours.InferenceSession(folder)
        results = opened.run(None, {item.name: stored[f"in.{item.name}"] for item in opened.get_inputs()})
        for index, result in enumerate(results):
            np.testing.assert_allclose(result, stored[f"out.{index}"], rtol=1e-4, atol=1e-5)
