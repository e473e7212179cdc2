"""The lowerings, one file per family. Importing this package registers them."""

from graphrt.convert.paddle.ops import (  # noqa: F401
    activation,
    arithmetic,
    arrays,
    conv,
    create,
    detection,
    index,
    linalg,
    norm,
    quantize,
    reduce,
    rnn,
    shape,
    signal,
    slices,
    vision,
)
