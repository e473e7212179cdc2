"""What binds ops to the native kernels, for both executors. Importing this package registers it all."""

import graphrt.kernels
from graphrt.cpu import ffi
from graphrt.cpu.emitted import epilogue, folding, fused, slopes

# isort: split
from graphrt.cpu import direct  # Its rows need their ops.
