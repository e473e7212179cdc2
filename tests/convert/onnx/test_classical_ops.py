"""Single nodes of ai.onnx.ml, and ops on strings, against onnxruntime: as they are, saved, and written back."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import graphrt
from tests.convert.onnx.graphs import assert_keeps_results, assert_same, normal, one_node, onnxruntime_outputs, parsed
from tests.forests import edgy

rng = np.random.default_rng(0)
x, integers = normal(40, 3), rng.integers(-1, 4, (9, 3))
texts = np.array(["The  cat, the HAT.", "", " Straße ΟΔΟΣ İ née ", "a;b;;c\td", "x", "ab abc"], object)
words = texts[rng.integers(0, len(texts), (4, 5))]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]


def floats(count):
    return normal(count).tolist()


def case(op_type, *inputs, **options):
    name = op_type if "." in op_type or op_type in STANDARD else f"ai.onnx.ml.{op_type}"
    return pytest.param(name, inputs, options, id=op_type)


STANDARD = ["Cast", "Equal", "Gather", "RegexFullMatch", "StringNormalizer", "StringSplit", "TfIdfVectorizer", "Unique"]


def encoders():
    yield case("Scaler", x, offset=floats(3), scale=floats(3))
    yield case("Scaler", x.astype(float) + 1e6, offset=[1e6], scale=[2.0])
    yield case("Scaler", integers, offset=[0.5], scale=[0.25])
    for norm in ("MAX", "L1", "L2"):
        yield case("Normalizer", np.vstack([x, np.zeros((1, 3), np.float32)]), norm=norm)
    yield case("Binarizer", x, threshold=0.3)
    yield case("Imputer", edgy(rng, 20, 3), imputed_value_floats=floats(3), replaced_value_float=np.nan)
    yield case("Imputer", integers, imputed_value_int64s=[7], replaced_value_int64=-1)
    yield case("ArrayFeatureExtractor", x, np.array([[2], [0]]))
    yield case("ArrayFeatureExtractor", texts, np.array([2, 0]))
    yield case("FeatureVectorizer", x, normal(40, 2), inputdimensions=[2, 4])
    yield case("FeatureVectorizer", integers[0], inputdimensions=[3])
    yield case("OneHotEncoder", x, cats_int64s=[1, 0, -1])
    yield case("OneHotEncoder", words, cats_strings=list(texts), zeros=0)
    for data in (words, integers):
        yield case("CategoryMapper", data, cats_strings=["x", "", "x", "q"], cats_int64s=[1, 2, 3, 2])
        yield case("LabelEncoder", data, ml=1, classes_strings=["x", ""], default_string="?")
    yield case("LabelEncoder", words, ml=2, keys_strings=["x", "", "x"], values_floats=floats(3))
    yield case("LabelEncoder", integers, ml=2, keys_int64s=[3, 0, 3], values_strings=["a", "b", "c"])
    yield case("LabelEncoder", edgy(rng, 30), ml=4, keys_floats=[np.nan, 0, 1], values_int64s=[4, 5, 6])
    keys, default = (numpy_helper.from_array(np.array(items)) for items in ([np.nan, 0.5], [9]))
    attrs = {"keys_tensor": keys, "values_int64s": [4, 5], "default_tensor": default}
    yield case("LabelEncoder", edgy(rng, 30).astype(float), ml=4, **attrs)
    yield case("ZipMap", x, classlabels_strings=["z", "é", "a"])
    yield case("ZipMap", x[0], classlabels_int64s=[5, -1, 2])


def linear_models():
    for transform in TRANSFORMS:
        for count in (1, 2):
            attrs = {"coefficients": floats(3 * count), "intercepts": floats(count), "post_transform": transform}
            yield case("LinearClassifier", x, outputs=2, classlabels_strings=["no", "yes"], **attrs)
            yield case("LinearRegressor", x, targets=count, **attrs)
    yield case(
        "LinearClassifier",
        integers[0],
        outputs=2,
        coefficients=floats(9),
        intercepts=floats(3),
        classlabels_ints=[4, 2, 9],
    )
    yield case(
        "LinearRegressor", np.float32([[0.01], [0.3], [0.7], [0.9]]), coefficients=[1.0], post_transform="PROBIT"
    )


def support_vectors():
    for kernel, classes in (("LINEAR", 2), ("POLY", 3), ("RBF", 2), ("RBF", 5), ("SIGMOID", 4)):
        sizes, pairs = rng.integers(1, 4, classes).tolist(), classes * (classes - 1) // 2
        shared = {"kernel_type": kernel, "kernel_params": [0.3, 0.2, 3.0], "support_vectors": floats(3 * sum(sizes))}
        yield case(
            "SVMRegressor",
            x,
            n_supports=sum(sizes),
            coefficients=floats(sum(sizes)),
            rho=[0.1],
            one_class=classes % 2,
            **shared,
        )
        shared |= {"vectors_per_class": sizes, "coefficients": floats(sum(sizes) * (classes - 1)), "rho": floats(pairs)}
        for more in ({}, {"post_transform": "LOGISTIC"}, {"prob_a": floats(pairs), "prob_b": floats(pairs)}):
            yield case("SVMClassifier", x, outputs=2, classlabels_ints=list(range(3, 3 + classes)), **shared, **more)
    for coefficients in (floats(6), np.abs(floats(6)).tolist()):
        yield case(
            "SVMClassifier",
            x,
            outputs=2,
            classlabels_strings=["a", "b"],
            coefficients=coefficients,
            rho=[0.1],
            kernel_params=floats(3),
        )
    yield case("SVMRegressor", x, coefficients=floats(3), rho=[0.1], kernel_params=floats(3))
    yield case("com.microsoft.CDist", x, normal(4, 3), metric="euclidean")


def listed_trees(prefix, targets, each, positive=False, count=9):
    """Trees of three nodes and four leaves, in which each leaf speaks for `each` of the targets."""
    modes = rng.choice(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"], (count, 7))
    weights = normal(4 * count * each)
    return {
        "nodes_treeids": np.repeat(np.arange(count) * 2, 7).tolist(),
        "nodes_nodeids": [0, 1, 2, 3, 4, 5, 9] * count,
        "nodes_modes": [f"BRANCH_{mode}" if i < 3 else "LEAF" for row in modes for i, mode in enumerate(row)],
        "nodes_truenodeids": [2, 3, 5, 0, 0, 0, 0] * count,
        "nodes_falsenodeids": [1, 4, 9, 0, 0, 0, 0] * count,
        "nodes_featureids": rng.integers(0, 3, 7 * count).tolist(),
        "nodes_values": rng.choice([-1, 0, 0.5, 1], 7 * count).tolist(),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 7 * count).tolist(),
        f"{prefix}_treeids": np.repeat(np.arange(count) * 2, 4 * each).tolist(),
        f"{prefix}_nodeids": np.repeat([3, 4, 5, 9] * count, each).tolist(),
        f"{prefix}_ids": [int(n) for _ in range(4 * count) for n in rng.permutation(targets)[:each]],
        f"{prefix}_weights": (abs(weights) / count / 1.6 if positive else weights).tolist(),
    }


def trees():
    rows = edgy(rng, 43, 3)
    for aggregate in ("SUM", "AVERAGE", "MIN", "MAX"):
        for targets, each in ((1, 1), (3, 3), (12, 1), (12, 2)):
            attrs = {"n_targets": targets, "aggregate_function": aggregate}
            attrs |= {"base_values": floats(targets)} if targets == each else {}
            yield case("TreeEnsembleRegressor", rows, **attrs, **listed_trees("target", targets, each))
    for transform in TRANSFORMS:
        yield case("TreeEnsembleRegressor", rows, n_targets=1, post_transform=transform, **listed_trees("target", 1, 1))
        attrs = {"outputs": 2, "post_transform": transform, "classlabels_strings": ["c", "a", "b"]}
        yield case("TreeEnsembleClassifier", rows, base_values=floats(3), **attrs, **listed_trees("class", 3, 1))
    for transform in ("NONE", "LOGISTIC"):
        for positive in (False, True):
            for bias in ({}, {"base_values": [0.1]}):
                attrs = {"outputs": 2, "post_transform": transform, "classlabels_int64s": [4, 7], **bias}
                yield case("TreeEnsembleClassifier", rows, **attrs, **listed_trees("class", 1, 1, positive))
                second = listed_trees("class", 1, 1, positive) | {"class_ids": [1] * 36}
                yield from [] if bias else [case("TreeEnsembleClassifier", rows, **attrs, **second)]
    yield case(
        "TreeEnsembleClassifier", integers, outputs=2, classlabels_int64s=[1, 2, 3], **listed_trees("class", 3, 3)
    )
    attrs = listed_trees("target", 2, 2)
    attrs["nodes_values_as_tensor"] = numpy_helper.from_array(np.array(attrs.pop("nodes_values")) + 1e-12)
    yield case("TreeEnsembleRegressor", rows.astype(float), n_targets=2, **attrs)
    for targets in (1, 2):  # A leaf with several weights for one target, as in skl2onnx's decision paths.
        attrs = listed_trees("target", 3, 3) | {"target_ids": rng.integers(0, targets, 108).tolist()}
        yield case("TreeEnsembleRegressor", rows, n_targets=targets, **attrs)
    yield case("TreeEnsemble", rows, ml=5, **placed_trees())


def placed_trees():
    """Two trees whose roots come last, with two tests for membership."""
    tensors = {"nodes_modes": np.uint8([6, 1, 6, 3]), "nodes_splits": np.float32([0, 0.5, 0, 0])}
    tensors |= {"leaf_weights": normal(6), "membership_values": np.float32([1, 3, -1, np.nan, 0, np.nan])}
    attrs = {"nodes_truenodeids": [0, 2, 0, 5], "nodes_trueleafs": [1, 1, 0, 1], "nodes_featureids": [0, 1, 2, 0]}
    attrs |= {"nodes_falsenodeids": [1, 3, 4, 1], "nodes_falseleafs": [1, 1, 1, 0], "tree_roots": [2, 3]}
    attrs |= {"leaf_targetids": [0, 1, 1, 0, 1, 0], "n_targets": 2, "nodes_missing_value_tracks_true": [1, 0, 0, 1]}
    return attrs | {name: numpy_helper.from_array(array) for name, array in tensors.items()}


def strings():
    for action, sensitive in (("LOWER", 0), ("UPPER", 1), ("NONE", 0)):
        attrs = {"case_change_action": action, "is_case_sensitive": sensitive, "stopwords": ["X"], "locale": "C.UTF-8"}
        yield case("StringNormalizer", texts, **attrs)
    for attrs in ({}, {"maxsplit": 1}, {"maxsplit": 0}, {"delimiter": ";"}, {"delimiter": " ", "maxsplit": 2}):
        yield case("StringSplit", texts, outputs=2, **attrs)
    yield case("RegexFullMatch", words, pattern=r"[\pL\s]+|\w*")
    for how, shortest, mark in (
        ({"tokenexp": "a|ab|abc|\\w+\\b"}, 1, 0),
        ({"tokenexp": "\\pL*"}, 3, 1),
        ({"tokenexp": "."}, 1, 1),
        ({"separators": [" ", "[;,.]"]}, 2, 0),
        ({"tokenexp": "none"}, 1, 1),
    ):
        yield case("com.microsoft.Tokenizer", words, mincharnum=shortest, mark=mark, pad_value="#", **how)
    pool = {"pool_strings": list(texts[[0, 2, 0, 1, 2, 2, 1, 0, 2]]), "ngram_counts": [0, 2, 6], "weights": floats(5)}
    for mode, shortest in (("TF", 2), ("IDF", 1), ("TFIDF", 1)):
        lengths = {"min_gram_length": shortest, "max_gram_length": 3, "max_skip_count": 2}
        tokens = texts[rng.integers(0, 3, (2, 12))]
        yield case("TfIdfVectorizer", tokens, mode=mode, ngram_indexes=[3, 0, 4, 1, 2], **pool, **lengths)
    yield case("com.microsoft.MurmurHash3", words, seed=3, positive=0)
    yield case("com.microsoft.MurmurHash3", integers.astype(np.int32))
    yield case("Cast", np.float32([1, -0.1, 1e-7, 123456789, np.nan, -np.inf]), to=TensorProto.STRING)
    yield case("Cast", np.array(["1", "-2.5e-3", "NaN", "-INF"], object), to=TensorProto.FLOAT)
    yield case("Cast", np.array(["9007199254740993", "-2.9"], object), to=TensorProto.INT64)
    yield case("Equal", words, np.array("x", object))
    yield case("Gather", texts, np.array(2))
    yield case("Unique", words, outputs=4)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"), [*encoders(), *linear_models(), *support_vectors(), *trees(), *strings()]
)
def test_one_node(op_type, inputs, options, tmp_path):
    assert_keeps_results(*one_node(op_type, inputs, **options), tmp_path)


@pytest.mark.parametrize("executor", ["direct", "compiled"])
@pytest.mark.parametrize(
    ("op_type", "keys", "values", "entries", "attrs"),
    [
        ("DictVectorizer", "STRING", "FLOAT", {"b": 1.5, "z": 2.0}, {"string_vocabulary": ["a", "b"]}),
        ("DictVectorizer", "INT64", "STRING", {7: "x"}, {"int64_vocabulary": [7, 1]}),
        ("CastMap", "INT64", "FLOAT", {7: 1.5, 2: -2.5}, {"cast_to": "TO_INT64"}),
        ("CastMap", "INT64", "STRING", {3: "1.5", 1: "2"}, {"map_form": "SPARSE", "max_map": 5}),
    ],
)
def test_a_map_is_fed_as_a_dict(op_type, keys, values, entries, attrs, executor, tmp_path):
    source, _ = one_node(f"ai.onnx.ml.{op_type}", [0], **attrs)
    items = helper.make_tensor_type_proto(getattr(TensorProto, values), [])
    source.graph.input[0].type.CopyFrom(helper.make_map_type_proto(getattr(TensorProto, keys), items))
    graphrt.load(source).save(tmp_path / "model.grt")
    model = graphrt.load(tmp_path / "model.grt", executor=executor)
    if values == "STRING":  # onnxruntime's Python interface cannot feed such a map.
        want = [np.array([["x", ""]], object) if op_type == "DictVectorizer" else np.float32([[0, 2, 0, 1.5, 0]])]
    else:
        want = onnxruntime_outputs(source, {"in0": entries})
    assert_same(list(model.run({"in0": entries}).values()), want)
    with pytest.raises(graphrt.GraphrtError, match="must be one dict of"):
        model.run({"in0": [entries]})
    with pytest.raises(graphrt.GraphrtError, match="look_up|sequence_at"):
        model.save(tmp_path / "model.onnx")


@pytest.mark.parametrize("executor", ["direct", "compiled"])
def test_strings_pass_through_branches_and_loops(executor):
    source = parsed("""g (string[N] x, float[N] w, bool c) => (string[N] y, string[?] z, string[?] again) {
        y = If(c) <
            then_branch = t () => (string[N] a) { tail = Constant <value_string = "!"> () a = StringConcat(x, tail) },
            else_branch = e () => (string[N] b) { b = Cast <to = 8> (w) }>
        z = Scan(w) <num_scan_inputs = 1, body = s (float v) => (string u) { u = Cast <to = 8> (v) }>
        again = Scan(y) <num_scan_inputs = 1, body = s (string p) => (string q) { q = StringConcat(p, p) }>
    }""")
    model = graphrt.load(source, executor=executor)
    for c in (True, False):
        feed = {"x": texts, "w": np.arange(6, dtype=np.float32), "c": np.array(c)}
        assert_same(list(model.run(feed).values()), onnxruntime_outputs(source, feed))
    assert model.run(feed, keep_on_device=True)["z"].tolist() == list("012345")


def test_where_onnxruntime_leaves_the_standard():
    """It drops the base value of a target that no leaf speaks for, and ignores the labels of two scored classes."""
    attrs = listed_trees("target", 1, 1)
    source, feed = one_node("ai.onnx.ml.TreeEnsembleRegressor", [x], n_targets=2, base_values=[0.0, 5.0], **attrs)
    assert (graphrt.load(source).run(feed)["out0"][:, 1] == 5).all()
    attrs = listed_trees("class", 2, 2)
    source, feed = one_node("ai.onnx.ml.TreeEnsembleClassifier", [x], 2, classlabels_int64s=[4, 7], **attrs)
    scores = onnxruntime_outputs(source, feed)[1]
    assert_same(list(graphrt.load(source).run(feed).values()), [np.array([4, 7])[scores.argmax(1)], scores])


def test_strings_are_fed_in_any_usual_form():
    model = graphrt.load(one_node("Identity", [np.array(["a", "b"], object)])[0])
    for given in (["é", "b"], np.array(["é", "b"]), np.array(["é".encode(), b"b"])):
        assert_same(model.run({"in0": given})["out0"], np.array(["é", "b"], object))
    for given, message in ((["a", np.nan], "holds nan"), ([b"\xff", b""], "not UTF-8"), ([1, 2], "of type int")):
        with pytest.raises(graphrt.GraphrtError, match=message):
            model.run({"in0": given})


def test_an_unknown_category_is_an_error_where_the_model_says_so():
    source, feed = one_node("ai.onnx.ml.OneHotEncoder", [texts], cats_strings=["x"], zeros=0)
    with pytest.raises(graphrt.GraphrtError, match="none of the categories"):
        graphrt.load(source).run(feed)


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("nodes_truenodeids", 1, 0, "cycle"),
        ("nodes_falsenodeids", 2, 2, "cycle"),
        ("nodes_truenodeids", 0, 6, "tree 0 has no such node"),
        ("nodes_truenodeids", 0, -1, "out of range"),
        ("nodes_featureids", 0, -1, "out of range"),
        ("nodes_nodeids", 1, 0, "same id"),
        ("nodes_modes", 0, "BRANCH_MAYBE", "BRANCH_MAYBE"),
        ("target_ids", 0, 2, "out of range"),
        ("target_treeids", 0, 1, "tree 1 has no such node"),
        ("nodes_values", slice(0, 1), [], "62 items"),
    ],
)
def test_a_broken_tree_is_refused_when_it_is_loaded(name, index, value, message):
    attrs = listed_trees("target", 2, 1)
    attrs[name][index] = value
    with pytest.raises(graphrt.GraphrtError, match=message):
        graphrt.load(one_node("ai.onnx.ml.TreeEnsembleRegressor", [x], n_targets=2, **attrs)[0])


@pytest.mark.parametrize(
    ("name", "items", "message"),
    [
        ("nodes_trueleafs", [0, 1, 0, 1], "cycle"),
        ("nodes_truenodeids", [6, 2, 0, 5], "out of range"),
        ("tree_roots", [2, 4], "out of range"),
    ],
)
def test_a_broken_tree_of_opset_5_is_refused(name, items, message):
    with pytest.raises(graphrt.GraphrtError, match=message):
        graphrt.load(one_node("ai.onnx.ml.TreeEnsemble", [x], ml=5, **placed_trees() | {name: items})[0])
