"""What the standard allows, but onnxruntime 1.32 has no CPU kernel for, or got one for only lately."""

_SMALL = "int8 uint8 int16 uint16"
_BY_DTYPE = {
    "Add Sub Mul Div Neg Equal Less Greater LessOrEqual GreaterOrEqual Max Min TopK Relu PRelu Pow": _SMALL,
    "ArgMax ArgMin ReduceMax ReduceMin Clip Pad NonZero Unique Resize DepthToSpace SpaceToDepth": "int16 uint16",
    "Where Trilu Einsum Range": f"bool {_SMALL}",
    "NonZero Unique Where Trilu TopK ArgMax ArgMin Einsum CumSum Pow Resize": "uint32 uint64",
    "ReduceMax ReduceMin ReduceSum ReduceProd ReduceMean ReduceL1 ReduceL2 ReduceLogSumExp": "uint32 uint64",
    "DepthToSpace SpaceToDepth": "bool string int32 uint32 int64 uint64",
    "Erf GridSample Col2Im Gemm PRelu": f"bool string {_SMALL} int32 uint32 int64 uint64",
    "SplitToSequence": f"{_SMALL} uint32 uint64",
    "Unique": "bool uint8 int32",
    "NonZero": "int8 string float64",
    "Relu": "int64",
    "Resize": "bool string int64",
    "Pad Trilu TensorScatter": "string",
    "BitCast": "bool",
    "QuantizeLinear": "int32",
    "Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan Erf Gelu Elu LeakyRelu PRelu HardSigmoid HardSwish": "float64",
    "Softplus Softsign Conv ConvTranspose Col2Im AveragePool LpPool GlobalAveragePool GlobalMaxPool": "float64",
    "GlobalLpPool MaxRoiPool MaxUnpool InstanceNormalization LRN MeanVarianceNormalization Det RNN": "float64",
    "Resize Multinomial": "float64",
}
_UNTIL = {(op_type, dtype): 99 for ops, text in _BY_DTYPE.items() for op_type in ops.split() for dtype in text.split()}
_UNTIL |= {("Clip", "float64"): 12, ("GridSample", "float64"): 20}
"""The first opset that has the op for a dtype of its data."""
_GONE = dict.fromkeys(["GlobalLpPool", "MaxRoiPool", "RoiAlign", "Multinomial"], 22) | {"ImageDecoder": 0}
_GONE |= {f"Random{law}{like}": 22 for law in ("Normal", "Uniform") for like in ("", "Like")}
"""The first opset that lacks the op."""
_CODES = ("float8", "int4", "uint4", "int2", "uint2")
_TAKE_CODES = ("Cast", "Transpose", "QuantizeLinear", "DequantizeLinear")


def has_kernel(op_type: str, opset: int, dtype: str, is_data: bool) -> bool:
    """For one operand's dtype. `is_data` says that it is not a mask, an index or the like."""
    if opset >= _GONE.get(op_type, 99) or dtype == "float4_e2m1fn":
        return False
    if dtype in ("bfloat16", "float8_e8m0fnu"):
        return op_type == "Cast"
    if dtype.startswith(_CODES):
        return op_type in _TAKE_CODES
    return not is_data or opset >= _UNTIL.get((op_type, dtype), 0)
