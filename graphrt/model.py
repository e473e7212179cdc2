"""What users hold: a program, its parameters and a device."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from graphrt.convert.load import read_model, write_model
from graphrt.convert.sniff import find_program_file
from graphrt.errors import GraphrtError
from graphrt.forks import claim_jax
from graphrt.ir import Program, verify
from graphrt.runtime.devices import DeviceLike, detached, resolve, to_host
from graphrt.runtime.dispatch import Env
from graphrt.runtime.exact import exact
from graphrt.runtime.inputs import check_inputs, check_params, require_mapping
from graphrt.runtime.plan import Folder, Plan, checked_threads, delivered, options_for, plan_for
from graphrt.runtime.weights import Weights


class Model:
    """A program with its parameters, on a device. Several threads may run it at once.

    `params` is a plain dict of read-only arrays, in the source's names, shapes and layouts. To change a weight, put
    another array in its place; the next run notices.

    `metadata` is a dict of strings, such as a model's labels. It starts as the source's, and `save` keeps it.

    `executor` is what `run` uses: "direct" calls one kernel after another and compiles nothing, "compiled" jits the
    program for each shape, and "auto" is direct on a CPU. `threads` limits the native kernels' threads.

    `optimize=False` runs the program op for op. `precision` is "float32", "tf32" (on a GPU) or "bfloat16". `buckets`
    maps a dynamic dim to the sizes that `run` pads it to, with zeros or with each input's entry in `pad_values`.
    """

    def __init__(
        self,
        program: Program,
        params: Mapping[str, Any] | None = None,
        device: DeviceLike = None,
        *,
        executor: str = "auto",
        threads: int | None = None,
        optimize: bool = True,
        precision: str = "float32",
        buckets: Mapping[str, Iterable[int]] | None = None,
        pad_values: Mapping[str, Any] | None = None,
    ) -> None:
        verify(program)
        self._program = program
        self._options = options_for(resolve(device), optimize, precision, executor)
        self._threads = checked_threads(threads)
        self._padding = {"buckets": buckets, "pad_values": pad_values}
        self._buckets = None
        if buckets or pad_values:
            from graphrt.runtime.buckets import Buckets

            self._buckets = Buckets(program, buckets or {}, pad_values or {})
        self._plans: dict[Any, Plan] = {}
        self._weights = Weights(program, {} if params is None else params, self._options.device)
        self.params: dict[str, Any] = dict(self._weights.values)
        self.metadata: dict[str, str] = dict(program.metadata)
        self._file: Path | None = None  # What it was loaded from. The files beside that may give its recipe.

    @property
    def program(self) -> Program:
        return self._program.with_metadata(self.metadata)

    @property
    def device(self) -> DeviceLike:
        """The device's name, or the mesh."""
        device = self._options.device
        return getattr(device.place_of_copies, "mesh", device.name)

    @property
    def executor(self) -> str:
        """What `run` uses: "direct" or "compiled"."""
        return self._options.executor

    @property
    def _settings(self) -> dict[str, Any]:
        """The keyword arguments that give another model this one's options, but for the device."""
        options = self._options
        chosen = {"executor": options.executor, "optimize": options.optimize, "precision": options.precision}
        return chosen | {"threads": self._threads} | self._padding

    @property
    def trainable(self) -> list[str]:
        """The names of the float weights, without running statistics and constants."""
        return [param.name for param in self._program.params if param.trainable]

    def run(
        self,
        inputs: Mapping[str, Any],
        fetch: Sequence[str] | None = None,
        *,
        seed: int | None = None,
        folder: Folder = None,
        keep_on_device: bool = False,
    ) -> dict[str, Any]:
        """The outputs, or the values named in `fetch`, as NumPy arrays. With `keep_on_device` they are JAX arrays.

        `seed` fixes what random ops draw. `folder` is where the program's file ops may read and write.
        """
        return self._run(inputs, fetch, seed, folder, keep_on_device, watch=True)

    def apply(
        self, params: Mapping[str, Any], inputs: Mapping[str, Any], fetch: Sequence[str] | None = None, *, seed: Any = 0
    ) -> dict[str, Any]:
        """`run` as a pure JAX function, for the caller's jit, grad and vmap. It follows the caller's x64 flag.

        A parameter that is not in `params` keeps the model's value. A name that the model lacks is an error.
        `seed` is an integer or a JAX random key.
        """
        from graphrt.runtime.run import apply_plan

        claim_jax()
        require_mapping(params, "params")
        plan = plan_for(self._program, inputs, fetch, self._options, training=True, kept=self._plans)
        own = self._current_weights().values
        if strangers := sorted(map(str, params.keys() - own.keys())):
            raise GraphrtError(
                f"The model has no parameter {strangers[0]!r}. Correct the name by `model.params`, "
                "or keep other values, such as a new head's, in a dict of their own."
            )
        weights = check_params(plan.source.params, {**own, **params})
        return apply_plan(plan, weights, check_inputs(plan.source.inputs, inputs), seed)

    def warm_up(self, shapes: Iterable[Mapping[str, Any]], fetch: Sequence[str] | None = None) -> None:
        """Prepare ahead. Each item maps inputs to shapes (or to arrays), or dynamic dims to sizes."""
        from graphrt.runtime.buckets import sample_inputs

        for sizes in shapes if isinstance(shapes, Iterable) and not isinstance(shapes, Mapping) else [shapes]:
            self._run(sample_inputs(self._program, sizes), fetch, 0, None, self.executor == "compiled", watch=False)

    def save(self, path: str | os.PathLike[str], *, opset: int | None = None, any_runtime: bool = False) -> None:
        """Write the program to `path`, and its checkpoint beside it. A name that ends in .onnx gets an ONNX model."""
        write_model(self.program, self._current_weights().values, path, opset, any_runtime)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {type_}" for name, type_ in self._program.inputs)
        outputs = ", ".join(output.name for output in self._program.outputs)
        return f"<Model ({inputs}) -> ({outputs}), {len(self.params)} parameters, on {self._options.device.name}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        """Only the dicts of parameters and metadata can be changed, so all else is shared."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), params=dict(self._current_weights().values), metadata=dict(self.metadata))
        return other

    def __copy__(self) -> "Model":
        return self.__deepcopy__({})

    def __reduce__(self) -> tuple[Any, ...]:
        """The device goes by its name, and the other process prepares the weights itself."""
        if not isinstance(self.device, str):
            raise GraphrtError("A Model on a mesh cannot be pickled. Use `model.save` and `graphrt.load`.")
        params = {name: to_host(value) for name, value in self._current_weights().values.items()}
        return (
            functools.partial(type(self), **self._settings),
            (self.program, params, self.device),
            {"_file": self._file},
        )

    def _run(
        self, inputs: Any, fetch: Any, seed: Any, folder: Any, keep_on_device: bool, watch: bool
    ) -> dict[str, Any]:
        plan = plan_for(self._program, inputs, fetch, self._options, training=False, kept=self._plans)
        values = check_inputs(plan.source.inputs, inputs)
        padded, changes = self._buckets.pad(values) if self._buckets else (values, None)
        if not plan.direct:
            results = self._run_compiled(plan, padded, seed, folder, keep_on_device, watch and not self._buckets)
        else:
            results = self._current_weights().for_plan(plan).run(padded, seed, folder, self._threads)
            if keep_on_device:
                results = exact(self._options.device.place)(list(results.values()))
                results = dict(zip((output.name for output in plan.program.outputs), results, strict=True))
        if self._buckets and changes:
            self._buckets.crop(plan, values, results, changes)
        return results

    @exact
    def _run_compiled(self, plan: Plan, inputs: Env, seed: Any, folder: Any, keep_on_device: bool, watch: bool) -> Env:
        inputs = detached(inputs) if keep_on_device else inputs
        results = plan.run(plan.drivers[1], inputs, self._current_weights().for_plan(plan), seed, folder, watch)
        return delivered(results, self._options.device, keep_on_device)

    def _current_weights(self) -> Weights:
        weights = self._weights
        if not weights.holds(self.params):
            with weights.changing():
                if not (weights := self._weights).holds(self.params):
                    weights = self._weights = weights.succeeded_by(self.params)
        return weights


def load(
    path: Any,
    device: DeviceLike = None,
    *,
    executor: str = "auto",
    threads: int | None = None,
    optimize: bool = True,
    precision: str = "float32",
    buckets: Mapping[str, Iterable[int]] | None = None,
    pad_values: Mapping[str, Any] | None = None,
) -> Model:
    """Open a .grt, an ONNX file (or its bytes or ModelProto), or a Paddle file, folder or prefix. See `Model`."""
    options = options_for(resolve(device), optimize, precision, executor)  # Refuse wrong ones before a long import.
    settings: dict[str, Any] = {"executor": executor, "threads": checked_threads(threads), "optimize": optimize}
    program, params = read_model(path)
    model = Model(
        program, params, options.device, precision=precision, buckets=buckets, pad_values=pad_values, **settings
    )
    model._file = find_program_file(path).absolute() if isinstance(path, str | os.PathLike) else None
    return model
