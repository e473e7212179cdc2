"""The kernel table and the built-in ops, one file per family. Importing this package registers them."""

from graphrt.kernels import conv, detection, loss, norm, pool, resize, rnn, sample  # noqa: F401  # noqa: F401
