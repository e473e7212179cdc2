"""The native kernels' rows of the table. Importing this package registers them, if the extension was built."""

from graphrt import native
from graphrt.cpu.direct.binding import LATER, UNSUITABLE, Absorbing, Call

if native.kernels:
    from graphrt.cpu.direct import chains, decoding, moves, products, recurrences, reductions, suppression, trees  # noqa: F401

__all__ = ["LATER", "UNSUITABLE", "Absorbing", "Call"]
