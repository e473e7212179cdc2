"""Run, differentiate and fine-tune saved ONNX and Paddle models on JAX.

The names in `__all__` are the whole public API. Each is imported when it is first used, so a program pays only for what
it calls. The installed plugins are loaded before the first.
"""

import importlib
from typing import TYPE_CHECKING, Any

from graphrt.errors import GraphrtError as GraphrtError
from graphrt.extras import import_jax
from graphrt.garbage import collection_paused
from graphrt.plugins import load_plugins_once

if TYPE_CHECKING:
    from graphrt import edit as edit
    from graphrt.convert.custom import lowering as lowering
    from graphrt.convert.custom import onnx_form as onnx_form
    from graphrt.convert.load import export_weights as export_weights
    from graphrt.formats.program_file import load_program as load_program
    from graphrt.formats.program_file import save_program as save_program
    from graphrt.ir import Builder as Builder
    from graphrt.ir import Program as Program
    from graphrt.ir.facts import Fact as Fact
    from graphrt.ir.lanes import Lane as Lane
    from graphrt.kernels.base import Host as Host
    from graphrt.kernels.base import Static as Static
    from graphrt.kernels.table import kernel as kernel
    from graphrt.kernels.table import public_op
    from graphrt.model import Model as Model
    from graphrt.model import load as load
    from graphrt.runtime.checkpoints import load_combine as load_combine
    from graphrt.runtime.checkpoints import save_combine as save_combine
    from graphrt.runtime.compiled.recompiles import RecompileWarning as RecompileWarning
    from graphrt.runtime.devices import register_device as register_device
    from graphrt.runtime.run import run_program as run_program
    from graphrt.runtime.run import run_program_grad as run_program_grad
    from graphrt.tasks.evaluation import evaluate as evaluate
    from graphrt.tasks.finetuning import finetune as finetune
    from graphrt.tasks.language.generation import generate as generate
    from graphrt.tasks.prediction import predict as predict
    from graphrt.tasks.quantizing import quantize as quantize
    from graphrt.training.call import train as train

    op = public_op

__version__ = "0.2.0"

_HOMES = {
    "Builder": "ir:Builder",
    "Fact": "ir.facts:Fact",
    "GraphrtError": "errors:GraphrtError",
    "Host": "kernels.base:Host",
    "Lane": "ir.lanes:Lane",
    "Model": "model:Model",
    "Program": "ir:Program",
    "RecompileWarning": "runtime.compiled.recompiles:RecompileWarning",
    "Static": "kernels.base:Static",
    "edit": "edit",
    "evaluate": "tasks.evaluation:evaluate",
    "export_weights": "convert.load:export_weights",
    "finetune": "tasks.finetuning:finetune",
    "generate": "tasks.language.generation:generate",
    "kernel": "kernels.table:kernel",
    "load": "model:load",
    "load_combine": "runtime.checkpoints:load_combine",
    "load_program": "formats.program_file:load_program",
    "lowering": "convert.custom:lowering",
    "onnx_form": "convert.custom:onnx_form",
    "op": "kernels.table:public_op",
    "predict": "tasks.prediction:predict",
    "quantize": "tasks.quantizing:quantize",
    "register_device": "runtime.devices:register_device",
    "run_program": "runtime.run:run_program",
    "run_program_grad": "runtime.run:run_program_grad",
    "save_combine": "runtime.checkpoints:save_combine",
    "save_program": "formats.program_file:save_program",
    "train": "training.call:train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphrt' has no attribute {name!r}")
    is_final = load_plugins_once()
    home, _, member = _HOMES[name].partition(":")
    try:
        with collection_paused():
            module = importlib.import_module(f"graphrt.{home}")
    except ModuleNotFoundError:
        import_jax()  # If that is what is missing, it says so.
        raise
    value = getattr(module, member) if member else module
    if is_final:  # A name that a plugin uses is not kept, so that other threads still come here and wait.
        globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
