"""Every lowering against its op's schemas: the standard's in all their versions, and onnxruntime's own."""

import inspect

import onnx
import pytest
from onnxruntime.capi import _pybind_state

from graphrt.convert.onnx.graph import _decoded
from graphrt.convert.onnx.registry import all_lowerings, lowering_for
from graphrt.convert.onnx.survey import NEWEST_OPSET, OLDEST_OPSET
from graphrt.ir.schema import check_for

HARMLESS = {
    ("Crop", "the attribute border is optional"),  # onnxruntime requires it all the same.
    ("GridSample", "the default of mode is bilinear"),  # The old spelling of ours.
    ("com.microsoft.GridSample", "the default of mode is bilinear"),
    ("RNN", "the default of activations is ('Tanh', 'Tanh')"),  # The lowering fills those in.
}
NEEDED = {  # The schemas of ai.onnx.ml leave these optional, but the ops mean nothing without them.
    "CategoryMapper": "cats_int64s cats_strings",
    "FeatureVectorizer": "inputdimensions",
    "LabelEncoder": "classes_strings",
    "LinearRegressor": "coefficients",
    "SVMClassifier": "coefficients rho",
    "SVMRegressor": "coefficients rho",
    "TreeEnsemble": "n_targets",
    "TreeEnsembleRegressor": "n_targets",
}
HARMLESS |= {(f"ai.onnx.ml.{op}", f"the attribute {name} is optional") for op in NEEDED for name in NEEDED[op].split()}
HARMLESS |= {("RegexFullMatch", "the attribute pattern is optional")}


def schemas():
    for schema in onnx.defs.get_all_schemas_with_history():
        opset = schema.since_version if schema.domain else max(schema.since_version, OLDEST_OPSET)
        if onnx.defs.get_schema(schema.name, opset, schema.domain).since_version == schema.since_version:
            yield schema, opset, {name: item.default_value for name, item in schema.attributes.items()}
    for schema in _pybind_state.get_all_operator_schema():
        if schema.domain == "com.microsoft" or not (schema.domain or onnx.defs.has(schema.name)):
            parse = onnx.AttributeProto.FromString
            yield schema, 1, {name: parse(item._default_value) for name, item in schema.attributes.items()}


def faults(schema, lowering, defaults):
    if len(schema.inputs) > len(lowering.inputs) and not lowering.takes_more(inspect.Parameter.VAR_POSITIONAL):
        yield "too few inputs"
    for ours, theirs in zip(lowering.inputs, schema.inputs, strict=False):
        if theirs.option.name == "Optional" and ours.default is ours.empty:
            yield f"the input {theirs.name} is optional"
    for name, default in defaults.items():
        if (ours := lowering.attributes.get(name)) is None:
            if not lowering.takes_more(inspect.Parameter.VAR_KEYWORD):
                yield f"no attribute {name}"
        elif default.type:
            value = _decoded(default, None)
            if not check_for(ours.annotation)(value):
                yield f"{name}={value} is refused"
            elif ours.default is not None and ours.default != pytest.approx(value):
                yield f"the default of {name} is {value}"
        elif ours.default is ours.empty and not schema.attributes[name].required:
            yield f"the attribute {name} is optional"


def test_every_input_attribute_and_default_is_taken():
    found = set()
    for schema, opset, defaults in schemas():
        op_type = f"{schema.domain}.{schema.name}".lstrip(".")
        if op_type in all_lowerings() and opset <= NEWEST_OPSET:
            found.update((op_type, fault) for fault in faults(schema, lowering_for(op_type, opset), defaults))
    assert found == HARMLESS
