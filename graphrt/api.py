"""The public names, which `graphrt` hands out on first use."""

import graphrt.edit as edit  # noqa: F401
from graphrt.convert.custom import lowering as lowering
from graphrt.convert.load import export_weights as export_weights
from graphrt.formats.program_file import load_program as load_program
from graphrt.formats.program_file import save_program as save_program
from graphrt.ir import Builder as Builder
from graphrt.ir import Program as Program
from graphrt.kernels.base import Host as Host
from graphrt.kernels.base import Static as Static
from graphrt.kernels.table import kernel as kernel
from graphrt.kernels.table import public_op as op  # noqa: F401
from graphrt.model import Model as Model
from graphrt.model import load as load
from graphrt.runtime.checkpoints import load_combine as load_combine
from graphrt.runtime.checkpoints import save_combine as save_combine
from graphrt.runtime.compiled.recompiles import RecompileWarning as RecompileWarning
from graphrt.runtime.devices import register_device as register_device
from graphrt.runtime.run import run_program as run_program
from graphrt.runtime.run import run_program_grad as run_program_grad
from graphrt.training import train as train
