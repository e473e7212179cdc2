"""The kernel table and the built-in ops, one file per family. Importing this package registers them."""

from graphrt.kernels import conv, norm, pool, resize, rnn  # noqa: F401
