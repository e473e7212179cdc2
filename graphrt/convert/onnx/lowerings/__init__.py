"""One file per family of ONNX ops. Importing this package registers them."""

from graphrt.convert.onnx.lowerings import (  # noqa: F401
    attention,
    control,
    conv,
    elementwise,
    fused,
    fused_attention,
    fused_quantized,
    index,
    norm,
    optimizers,
    quantize,
    random,
    reduce,
    rnn,
    shape,
    signal,
    vision,
)
