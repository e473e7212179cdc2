"""The native kernels' rows of the table. Importing this package registers them, if the extension was built."""

from graphrt.kernels.native.binding import LATER, Absorbing

__all__ = ["LATER", "Absorbing"]
