"""One file per family of ONNX ops. Importing this package registers them."""

from graphrt.convert.onnx.lowerings import (  # noqa: F401
    attention,
    control,
    conv,
    elementwise,
    fused,
    fused_attention,
    index,
    norm,
    quantize,
    random,
    reduce,
    rnn,
    shape,
    signal,
    vision,
)
