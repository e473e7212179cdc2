"""The files in `ops/`, and the ONNX ops that each reads. `python -m tools.reference` writes this file."""

FAMILIES = {
    "arithmetic": (
        "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Clip Div Equal Greater GreaterOrEqual Less LessOrEqual Max "
        "Mean Min Mod Mul Or PRelu Pow Sub Sum Where Xor"
    ),
    "attention": "Attention ai.onnx.preview.FlexAttention",
    "boxes": "",
    "casts": "BitCast Cast CastLike",
    "complex": "",
    "control": "If Loop Scan",
    "conv": "CausalConvWithState Col2Im Conv ConvTranspose DeformConv com.microsoft.CausalConvWithState",
    "decoding": "",
    "encoders": (
        "ai.onnx.ml.ArrayFeatureExtractor ai.onnx.ml.Binarizer ai.onnx.ml.CastMap ai.onnx.ml.CategoryMapper "
        "ai.onnx.ml.DictVectorizer ai.onnx.ml.FeatureVectorizer ai.onnx.ml.Imputer ai.onnx.ml.LabelEncoder "
        "ai.onnx.ml.Normalizer ai.onnx.ml.OneHotEncoder ai.onnx.ml.Scaler ai.onnx.ml.ZipMap"
    ),
    "experts": "com.microsoft.MoE com.microsoft.QMoE",
    "forests": "ai.onnx.ml.TreeEnsemble ai.onnx.ml.TreeEnsembleClassifier ai.onnx.ml.TreeEnsembleRegressor",
    "fused": (
        "com.microsoft.BiasAdd com.microsoft.BiasGelu com.microsoft.BiasSplitGelu "
        "com.microsoft.EmbedLayerNormalization com.microsoft.FastGelu com.microsoft.FusedConv com.microsoft.FusedGemm"
        " com.microsoft.FusedMatMul com.microsoft.Gelu com.microsoft.GemmFastGelu com.microsoft.GroupNorm "
        "com.microsoft.QEmbedLayerNormalization com.microsoft.QuickGelu com.microsoft.SkipLayerNormalization "
        "com.microsoft.SkipSimplifiedLayerNormalization com.microsoft.TransposeMatMul"
    ),
    "fused_attention": "com.microsoft.Attention com.microsoft.MultiHeadAttention com.microsoft.QAttention",
    "grouped_attention": "com.microsoft.GroupQueryAttention",
    "index": (
        "ArgMax ArgMin Compress Gather GatherElements GatherND NonZero OneHot Scatter ScatterElements ScatterND TopK "
        "Unique"
    ),
    "integer_products": (
        "ConvInteger MatMulInteger QLinearConv QLinearMatMul com.microsoft.DynamicQuantizeMatMul "
        "com.microsoft.MatMulIntegerToFloat com.microsoft.QGemm com.microsoft.QLinearConv"
    ),
    "linalg": "Det Einsum Gemm GroupedMatMul MatMul com.microsoft.Inverse",
    "linear_attention": "LinearAttention com.microsoft.LinearAttention",
    "norm": (
        "BatchNormalization GroupNormalization InstanceNormalization LRN LayerNormalization LpNormalization "
        "MeanVarianceNormalization RMSNormalization SimplifiedLayerNormalization"
    ),
    "optimizers": "ai.onnx.preview.training.Adagrad ai.onnx.preview.training.Adam ai.onnx.preview.training.Momentum",
    "packing": (
        "DequantizePacked Pack Unpack com.microsoft.GatherBlockQuantized com.microsoft.MatMulBnb4 "
        "com.microsoft.MatMulNBits"
    ),
    "pool": "AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool MaxUnpool",
    "predictors": (
        "ai.onnx.ml.LinearClassifier ai.onnx.ml.LinearRegressor ai.onnx.ml.SVMClassifier ai.onnx.ml.SVMRegressor"
    ),
    "qlinear": (
        "com.microsoft.NhwcMaxPool com.microsoft.QLinearAdd com.microsoft.QLinearAveragePool "
        "com.microsoft.QLinearConcat com.microsoft.QLinearGlobalAveragePool com.microsoft.QLinearLeakyRelu "
        "com.microsoft.QLinearMul com.microsoft.QLinearSigmoid com.microsoft.QLinearSoftmax "
        "com.microsoft.QLinearWhere"
    ),
    "quantize": (
        "DequantizeLinear DynamicQuantizeLinear QuantizeLinear com.microsoft.DequantizeLinear "
        "com.microsoft.QuantizeLinear"
    ),
    "random": "Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    "rearrange": "Concat DepthToSpace SpaceToDepth Split Transpose Trilu com.microsoft.Trilu",
    "reduce": (
        "CumProd CumSum LogCumSumExp ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin "
        "ReduceProd ReduceSum ReduceSumSquare"
    ),
    "resize": "Resize Upsample",
    "retired": (
        "Affine Crop DynamicSlice ImageScaler ParametricSoftplus Scale ScaledTanh com.microsoft.CDist "
        "com.microsoft.ExpandDims com.microsoft.GatherND com.microsoft.MatMulInteger16 com.microsoft.Pad "
        "com.microsoft.Range com.microsoft.Unique"
    ),
    "rnn": "GRU LSTM RNN com.microsoft.DynamicQuantizeLSTM",
    "rotary": "RotaryEmbedding com.microsoft.RotaryEmbedding",
    "selection": "",
    "sequences": (
        "ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceAt SequenceConstruct SequenceEmpty"
        " SequenceErase SequenceInsert SequenceLength SequenceMap SplitToSequence"
    ),
    "shape": "ConstantOfShape Expand EyeLike Flatten Range Reshape Shape Size Squeeze Tile Unsqueeze",
    "signal": "BlackmanWindow DFT HammingWindow HannWindow MelWeightMatrix STFT",
    "slices": "CenterCropPad Pad ReverseSequence Slice TensorScatter",
    "softmax": "Hardmax LogSoftmax NegativeLogLikelihoodLoss Softmax SoftmaxCrossEntropyLoss",
    "special": "",
    "text": (
        "ImageDecoder RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer "
        "com.microsoft.MurmurHash3 com.microsoft.Tokenizer"
    ),
    "unary": (
        "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor GeGLU Gelu "
        "HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu "
        "Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt SwiGLU Swish Tan Tanh ThresholdedRelu"
    ),
    "vision": "AffineGrid GridSample MaxRoiPool NonMaxSuppression RoiAlign com.microsoft.GridSample",
    "windows": "",
}
