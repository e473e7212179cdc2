"""The kernel table and the built-in ops, one file per family. Importing this package registers them."""

from graphrt.kernels import (  # noqa: F401
    arithmetic,
    calls,
    cast,
    control,
    conv,
    cpu,
    detection,
    index,
    linalg,
    loss,
    norm,
    pool,
    reduce,
    resize,
    rnn,
    sample,
    shape,
    unary,
)
