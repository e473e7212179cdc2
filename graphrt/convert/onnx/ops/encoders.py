"""The ops of ai.onnx.ml that prepare features, and those that deal with maps."""

from typing import Any, Literal

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.registry import CLASSICAL
from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, Builder, Tensor, TensorType, dtype_name
from graphrt.kernels.base import Ints

Floats = tuple[float, ...]
Strings = tuple[str, ...]
MOST_COLUMNS = 1 << 24
_PLURALS = {"string": "strings", "int64": "int64s", "float32": "floats"}


def one_of(what: str, **lists: Any) -> np.ndarray:
    """The only one of these attributes that is given. Each is passed under the name of its dtype, or as `tensor`."""
    given = {name: items for name, items in lists.items() if items is not None and np.size(items)}
    if len(given) != 1:
        raise GraphrtError(f"It needs one list of {what}, but has {len(given)}.")
    ((name, items),) = given.items()
    return np.array(items, DTYPES.get(name)).reshape(-1)


@lowers("ai.onnx.ml.Scaler")
def read_scaler(node: Node, x: str, *, offset: Floats = (), scale: Floats = ()) -> str:
    b = node.b
    y = b.op("as_float", x)
    for kind, name, given in (("sub", "offset", offset), ("mul", "scale", scale)):
        if given:
            node.untrainable(statistic := node.fitted(name))
            y = b.op(kind, y, b.op("cast_like", statistic, y))
    return b.op("cast", y, dtype="float32")


@lowers("ai.onnx.ml.Normalizer")
def read_normalizer(node: Node, x: str, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> str:
    x = node.b.op("cast", x, dtype="float32")
    return _divided_unless_zero(node.b, x, node.b.op(f"reduce_{norm.lower()}", x, [-1], keepdims=True))


def _divided_unless_zero(b: Builder, x: str, divisor: str) -> str:
    is_zero = b.op("equal", divisor, np.float32(0))
    return b.op("div", x, b.op("where", is_zero, np.float32(1), divisor))


@lowers("ai.onnx.ml.Binarizer")
def read_binarizer(node: Node, x: str, *, threshold: float = 0.0) -> str:
    b = node.b
    real = b.op("as_float", x)
    return b.op("cast_like", b.op("greater", real, b.op("cast_like", np.float32(threshold), real)), x)


@lowers("ai.onnx.ml.Imputer")
def read_imputer(
    node: Node,
    x: str,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> str:
    b, values = node.b, one_of("imputed values", float32=imputed_value_floats, int64=imputed_value_int64s)
    replaced = values.dtype.type(replaced_value_float if imputed_value_floats else replaced_value_int64)
    is_missing = b.op("isnan", x) if np.isnan(replaced) else b.op("equal", x, b.op("cast_like", replaced, x))
    return b.op("where", is_missing, b.op("cast_like", values, x), x)


@lowers("ai.onnx.ml.ArrayFeatureExtractor")
def read_array_feature_extractor(node: Node, x: str, indices: str) -> str:
    b = node.b
    return b.op("expand", b.op("gather", x, b.op("flatten", indices), axis=-1), [1, 1])  # A vector becomes one row.


@lowers("ai.onnx.ml.FeatureVectorizer")
def read_feature_vectorizer(node: Node, *inputs: str, inputdimensions: Ints) -> str:
    if len(inputs) != len(inputdimensions) or min(inputdimensions, default=-1) < 0:
        raise GraphrtError(f"It has {len(inputs)} inputs, and inputdimensions must give a size for each.")
    b, parts = node.b, []
    for x, size in zip(inputs, inputdimensions, strict=True):
        rows = b.op("as_matrix", b.op("expand", b.op("cast", x, dtype="float32"), [1, 1]))
        parts.append(b.op("slice", b.op("pad", rows, [0, 0, 0, size]), [0], [size], [1]))
    return b.op("concat", *parts, axis=1)


@lowers("ai.onnx.ml.OneHotEncoder")
def read_one_hot_encoder(
    node: Node, x: str, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1
) -> str:
    b, keys = node.b, one_of("categories", int64=cats_int64s, string=cats_strings)
    found = b.op("find", x if cats_strings else b.op("cast", x, dtype="int64"), keys=keys, strict=not zeros)
    return b.op("cast", b.op("one_hot", found, len(keys)), dtype="float32")


@lowers("ai.onnx.ml.CategoryMapper")
def read_category_mapper(
    node: Node,
    x: str,
    *,
    cats_int64s: Ints,
    cats_strings: Strings,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> str:
    if len(cats_int64s) != len(cats_strings):
        raise GraphrtError(f"It pairs {len(cats_strings)} strings with {len(cats_int64s)} integers.")
    pairs: dict[str, Any] = {"names": np.array(cats_strings, object), "numbers": np.array(cats_int64s, np.int64)}
    return node.b.op("swap_labels", x, default_name=default_string, default_number=default_int64, **pairs)


@writes("swap_labels")
def write_swap_labels(
    g: Writer, x: Value, *, names: Tensor, numbers: Tensor, default_name: str, default_number: int
) -> Value:
    type_ = TensorType(x.type.shape, "int64" if x.dtype == "string" else "string")
    pairs = {"cats_strings": names.array.tolist(), "cats_int64s": numbers.array.tolist()}
    x = x if x.dtype == "string" else x.cast("int64")
    return classical_node(
        "CategoryMapper", x, type_, default_string=default_name, default_int64=default_number, **pairs
    )


def classical_node(op_type: str, x: Value, type_: TensorType, **attrs: Any) -> Value:
    return x.g.add(op_type, [x], [type_], attrs, CLASSICAL)[0]


@lowers("ai.onnx.ml.LabelEncoder")
def read_label_encoder_1(
    node: Node, x: str, *, classes_strings: Strings, default_int64: int = -1, default_string: str = "_Unused"
) -> str:
    defaults: dict[str, Any] = {"default_int64": default_int64, "default_string": default_string}
    numbers = tuple(range(len(classes_strings)))
    return read_category_mapper(node, x, cats_int64s=numbers, cats_strings=classes_strings, **defaults)


@lowers("ai.onnx.ml.LabelEncoder", since=2)
def read_label_encoder(
    node: Node,
    x: str,
    *,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Strings = (),
    keys_tensor: np.ndarray | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Strings = (),
    values_tensor: np.ndarray | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: np.ndarray | None = None,
) -> str:
    keys = one_of("keys", float32=keys_floats, int64=keys_int64s, string=keys_strings, tensor=keys_tensor)
    values = one_of("values", float32=values_floats, int64=values_int64s, string=values_strings, tensor=values_tensor)
    if len(keys) != len(values):
        raise GraphrtError(f"It has {len(keys)} keys, but {len(values)} values.")
    if default_tensor is not None and (default_tensor.size != 1 or default_tensor.dtype != values.dtype):
        raise GraphrtError(f"Its default_tensor must be one {dtype_name(values.dtype)}, as its values are.")
    listed = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    default = np.array(listed if default_tensor is None else default_tensor, values.dtype)
    return node.b.op("gather", np.append(values, default), node.b.op("find", x, keys=keys))


@writes("find")
def write_find(g: Writer, x: Value, *, keys: Tensor, strict: bool) -> Value:
    count = keys.array.size
    dtype = "int64" if "int" in keys.dtype else keys.dtype
    if dtype in _PLURALS and count:
        distinct, first = np.unique(keys.array, return_index=True)
        pairs = {f"keys_{_PLURALS[dtype]}": distinct.tolist(), "values_int64s": first.tolist()}
        found = classical_node(
            "LabelEncoder", x.cast(dtype), TensorType(x.type.shape, "int64"), default_int64=count, **pairs
        )
        if dtype == "float32" and np.isnan(distinct[-1]):  # Before its version 4, LabelEncoder need not find NaN.
            found = x.apply("isnan").choose(int(first[-1]), found)
    else:
        wide, row = x.unsqueeze(-1), g.constant(keys.array.ravel())
        is_key = wide.equals(row) | (wide.apply("isnan") & row.apply("isnan"))
        found = is_key.choose(g.constant(range(count)), count).reduce("min", -1)
    return g.constant(range(count)).take(found) if strict else found  # An index out of range is an error.


@lowers("ai.onnx.ml.ZipMap")
def read_zip_map(node: Node, x: str, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()) -> str:
    return node.b.op("zip_map", x, labels=one_of("labels", int64=classlabels_int64s, string=classlabels_strings))


@writes("zip_map")
def write_zip_map(g: Writer, scores: Value, *, labels: Tensor) -> Value:
    if labels.dtype not in ("int64", "string") or scores.dtype != "float32":
        raise GraphrtError("ONNX's ZipMap takes float32 scores, and int64 or string labels.")
    type_ = TensorType(None, "float32", sequence=True, keys=labels.dtype)
    return classical_node("ZipMap", scores, type_, **{f"classlabels_{_PLURALS[labels.dtype]}": labels.array.tolist()})


@lowers("ai.onnx.ml.DictVectorizer")
def read_dict_vectorizer(node: Node, x: str, *, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()) -> str:
    wanted = one_of("keys", int64=int64_vocabulary, string=string_vocabulary)
    return node.b.op("look_up", *_keys_and_values(node.b, x), wanted=wanted[None])


def _keys_and_values(b: Builder, entries: str) -> list[str]:
    return [b.op("sequence_at", entries, index) for index in range(2)]


@lowers("ai.onnx.ml.CastMap")
def read_cast_map(
    node: Node,
    x: str,
    *,
    cast_to: Literal["TO_FLOAT", "TO_INT64", "TO_STRING"] = "TO_FLOAT",
    map_form: Literal["DENSE", "SPARSE"] = "DENSE",
    max_map: int = 1,
) -> str:
    b, (keys, values) = node.b, _keys_and_values(node.b, x)
    values = b.op("cast", values, dtype={"TO_FLOAT": "float32", "TO_INT64": "int64", "TO_STRING": "string"}[cast_to])
    if map_form == "DENSE":
        return b.op("unsqueeze", values, [0])
    if not 0 < max_map <= MOST_COLUMNS:
        raise GraphrtError(f"max_map={max_map} is not supported. It goes from 1 to {MOST_COLUMNS:,}.")
    return b.op("look_up", keys, values, wanted=np.arange(max_map)[None])
