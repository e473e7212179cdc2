"""Models as skl2onnx and onnxmltools write them, against onnxruntime."""

import jax
import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import ensemble, linear_model, preprocessing, svm
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

import graphrt
from graphrt.cli import main
from tests.convert.onnx.graphs import assert_keeps_results, assert_same, onnxruntime_outputs

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
rng = np.random.default_rng(0)
x, fresh = rng.normal(size=(2, 150, 5)).astype(np.float32)
amount = x[:, 0] + x[:, 1] * x[:, 2]
binary, three = (amount > 0).astype(int), np.array(["low", "mid", "high"])[np.digitize(amount, [-0.5, 0.5])]
sentences = np.array([" ".join(rng.choice(["The", "cat", "sat,", "née", "42", "dog!", "of"], 6)) for _ in x], object)


def exported(model, y, **options):
    return to_onnx(model.fit(x, y), x[:1], **options)


def scaled(model):
    return make_pipeline(SimpleImputer(), preprocessing.StandardScaler(), model)


def with_holes(rows):
    """Some features are missing, and the last one is a category."""
    rows = np.where(rng.random(rows.shape) < 0.1, np.nan, rows).astype(np.float32)
    rows[:, -1] = np.abs(rows[:, 0] * 5).round() % 7
    return rows


@pytest.mark.parametrize(
    ("model", "y", "executor"),
    [
        (ensemble.RandomForestClassifier(9, random_state=0), binary, "direct"),
        (ensemble.RandomForestClassifier(9, random_state=0), three, "compiled"),
        (ensemble.GradientBoostingClassifier(n_estimators=5), binary, "direct"),
        (ensemble.GradientBoostingClassifier(n_estimators=5), three, "direct"),
        (ensemble.ExtraTreesRegressor(5, random_state=0), x[:, :2], "direct"),
        (scaled(linear_model.LogisticRegression()), three, "compiled"),
        (scaled(linear_model.Ridge()), amount, "direct"),
        (svm.LinearSVC(), binary, "direct"),
        (svm.SVC(), three, "direct"),
        (svm.SVC(probability=True, random_state=0), three, "compiled"),
        (svm.SVR(kernel="poly", C=0.05), amount, "direct"),
        (svm.OneClassSVM(nu=0.02), None, "direct"),
    ],
    ids=lambda item: type(item).__name__,
)
def test_scikit_learn(model, y, executor, tmp_path):
    assert_keeps_results(exported(model, y), {"X": fresh}, tmp_path, executor)


@pytest.mark.parametrize("y", [binary, np.unique(three, return_inverse=True)[1], amount], ids=["two", "three", "real"])
@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_boosting_libraries(library, y, tmp_path):
    package, tools = pytest.importorskip(library), pytest.importorskip("onnxmltools")
    kind = {"lightgbm": "LGBM", "xgboost": "XGB"}[library] + ("Regressor" if y is amount else "Classifier")
    quiet = {"verbose": -1, "min_child_samples": 3, "min_data_per_group": 3} if library == "lightgbm" else {}
    model = getattr(package, kind)(n_estimators=8, n_jobs=1, **quiet)
    model.fit(with_holes(x), y, **({"categorical_feature": [4]} if quiet else {}))
    types = [("X", tools.convert.common.data_types.FloatTensorType([None, 5]))]
    source = getattr(tools, f"convert_{library}")(model, initial_types=types)
    assert_keeps_results(source, {"X": with_holes(fresh)}, tmp_path)


def text_classifier():
    vectorizer = TfidfVectorizer(ngram_range=(1, 2))
    model = make_pipeline(vectorizer, linear_model.LogisticRegression()).fit(sentences, three)
    options = {id(vectorizer): {"locale": "C.UTF-8"}}
    return to_onnx(model, initial_types=[("X", StringTensorType([None, 1]))], options=options)


@pytest.mark.parametrize("executor", ["direct", "compiled"])
def test_a_text_classifier(executor, tmp_path):
    assert_keeps_results(
        text_classifier(), {"X": np.array([*sentences[:5], "", "Unseen"], object)[:, None]}, tmp_path, executor
    )


@pytest.mark.parametrize("executor", ["direct", "compiled"])
def test_a_table_of_categories_and_numbers(executor, tmp_path):
    table = np.column_stack([three.astype(object), np.abs(x[:, 3])])
    columns = [("kind", preprocessing.OneHotEncoder(handle_unknown="ignore"), [0]), ("size", "passthrough", [1])]
    model = make_pipeline(ColumnTransformer(columns), MultinomialNB()).fit(table, binary)
    source = to_onnx(model, initial_types=[("kind", StringTensorType([None, 1])), ("size", FloatTensorType([None, 1]))])
    feed = {"kind": np.array([["mid"], ["other"]], object), "size": np.float32([[1], [2]])}
    assert_keeps_results(source, feed, tmp_path, executor)


@pytest.mark.parametrize("last", [linear_model.LogisticRegression(), svm.SVC(probability=True, random_state=0)])
def test_gradients_match_differences_in_onnxruntime(last, tmp_path):
    source = exported(scaled(last), three, options={"zipmap": False})
    model, rows, weights = graphrt.load(source), fresh[:4], rng.normal(size=(4, 3)).astype(np.float32)
    gradients = graphrt.run_program_grad(model.program, {"X": rows}, model.params, {"probabilities": weights})
    assert {name.rpartition(".")[2] for name in gradients} - {"rho", "intercepts"} == {"X", "coefficients"}

    def loss(name, change):
        graphrt.export_weights({} if name == "X" else {name: model.params[name] + change}, source, tmp_path / "m.onnx")
        feed = {"X": rows + change if name == "X" else rows}
        return np.sum(onnxruntime_outputs(tmp_path / "m.onnx", feed)[1] * weights, dtype=float)

    for name, gradient in gradients.items():
        step = 1e-3 * gradient / np.linalg.norm(gradient)
        assert loss(name, step) - loss(name, -step) == pytest.approx(2 * np.sum(gradient * step), rel=0.02), name


def test_a_text_classifier_differentiates_from_its_strings():
    model, feed = graphrt.load(text_classifier()), {"X": sentences[:3, None]}
    (scores,) = (op.inputs[0] for op in model.program.ops if op.kind == "zip_map")
    weights = np.eye(3, dtype=np.float32)
    expected = graphrt.run_program_grad(model.program, feed, model.params, {scores: weights})
    trained = {name: model.params[name] for name in expected}
    found = jax.grad(lambda params: (model.apply(params, feed, [scores])[scores] * weights).sum())(trained)
    assert any(gradient.any() for gradient in expected.values())
    assert_same(list(map(np.asarray, map(found.get, expected))), list(expected.values()))


def test_the_command_line_takes_strings_and_writes_maps(tmp_path):
    onnx.save(source := text_classifier(), path := tmp_path / "text.onnx")
    np.save(tmp_path / "x.npy", sentences[:3, None].astype(str))
    assert not main(["run", str(path), "--inputs", str(tmp_path / "x.npy"), "-o", str(tmp_path / "y.npz")])
    labels, maps = onnxruntime_outputs(source, {"X": sentences[:3, None]})
    with np.load(tmp_path / "y.npz") as saved:
        assert saved["output_label"].tolist() == labels.tolist()
        assert saved["output_probability[mid]"] == pytest.approx([item["mid"] for item in maps], rel=1e-5)
    assert not main(["convert", str(path), "-o", str(tmp_path / "text.grt"), "--verify"])
    assert not main(["inspect", str(tmp_path / "text.grt")])
