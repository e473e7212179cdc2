"""Let a model that was exported with a fixed batch take any number of samples.

The size of the batch is baked into such a model's reshapes and constants, where a 1 looks like any other. So each op is
run on two samples, apart and together, and is rewritten until it gives together what it gave apart.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np

from graphrt.edit.draft import derived, dim_names, evaluated, require_model, unused_name, without
from graphrt.edit.repairs import REPAIRS, Batching, looped
from graphrt.edit.samples import Place, Values, after_reshape, agree, drawn, joined, place_in, run_ops
from graphrt.errors import GraphrtError
from graphrt.ir import Dim, Op, Program, TensorType
from graphrt.ir.schema import SIGNATURES, is_random
from graphrt.model import Model
from graphrt.passes.flow import data_inputs

_SIZES = (64, 48, 224, 32, 1)  # For the other dynamic dims: the first that the model runs with.
_RESHAPES = ("reshape", "flatten", "as_matrix")


def free_batch(model: Model) -> Model:
    """A model that takes any number of samples, and gives for each what `model` gives for it.

    The batch is the first dim of the first input, and of every input that starts with the same size.
    """
    first = next((item.type.shape for item in require_model(model).program.inputs if item.type.shape), None)
    if first is None or first[0] == 0:
        raise GraphrtError("The model has no input with a first dim, so it has no batch to free.")
    axes = _batch_axes(model.program, first[0])
    batch = first[0] if isinstance(first[0], int) else 1
    size = _workable_size(model, axes, batch)
    if isinstance(first[0], int):
        return _freed(model, axes, batch, size)
    if not _is_free(model, axes, size):  # Someone may have renamed the dim, and left the reshapes.
        with suppress(GraphrtError):
            return _Freeing(model, axes, batch, size).rewrite(may_loop=False)
        _workable_size(model, axes, 3)  # It takes any batch, though it does not keep the samples apart.
    return derived(model, model.program, model.params)


def _freed(model: Model, axes: dict[str, int], batch: int, size: int) -> Model:
    """A further input of one number may be a sample's, or a setting such as a count of steps. The model shows which."""
    try:
        return _Freeing(model, axes, batch, size).rewrite(may_loop=True)
    except GraphrtError as error:
        settings = [name for name in list(axes)[1:] if dict(model.program.inputs)[name].shape == (1,)]
        if settings:
            with suppress(GraphrtError):
                fewer = {name: axis for name, axis in axes.items() if name not in settings}
                return _Freeing(model, fewer, batch, size).rewrite(may_loop=True)
        raise GraphrtError(f"Cannot free the batch. {error}") from error


def _is_free(model: Model, axes: dict[str, int], size: int) -> bool:
    """Whether each output for two samples is one sample's after the other's."""
    samples = [_sample(model.program, axes, 1, size, seed) for seed in (1, 2)]
    both = samples[0] | {name: np.concatenate([item[name] for item in samples], axis) for name, axis in axes.items()}
    try:
        *apart, together = (evaluated(model.program, model.params, inputs) for inputs in (*samples, both))
    except GraphrtError:
        return False
    return all(
        isinstance(value, np.ndarray)
        and (place := place_in(value, [outputs[name] for outputs in apart], ())) is not None
        and 1 in (place.run, place.axis + 1)
        for name, value in together.items()
    )


def _batch_axes(program: Program, batch: Dim) -> dict[str, int]:
    """A recurrent state or a cache has the batch further in: there it is the only dim of that size."""
    axes = {}
    for name, type_ in program.inputs:
        if type_.sequence or type_.shape is None:
            raise GraphrtError(f"Cannot free the batch: input {name!r} is {type_}, not a tensor of a known rank.")
        shape = type_.shape
        if shape and (shape[0] == batch or not (isinstance(batch, int) or isinstance(shape[0], int))):
            axes[name] = 0
        elif len(shape) > 2 and batch is not None and shape.count(batch) == 1:
            axes[name] = shape.index(batch)
    return axes


def _sample(program: Program, axes: dict[str, int], batch: int, size: int, seed: int) -> Values:
    """Random inputs. Those without a batch are the same for every seed."""
    inputs = {}
    for index, (name, type_) in enumerate(program.inputs):
        shape = [n if isinstance(n, int) else size for n in type_.shape or ()]
        if name in axes:
            shape[axes[name]] = batch
        inputs[name] = drawn(type_, shape, np.random.default_rng([index, seed if name in axes else 0]))
    return inputs


def _workable_size(model: Model, axes: dict[str, int], batch: int) -> int:
    errors = []
    has_open_dims = any(
        not isinstance(n, int) and axis != axes.get(name)
        for name, type_ in model.program.inputs
        for axis, n in enumerate(type_.shape or ())
    )
    for size in _SIZES if has_open_dims else _SIZES[:1]:
        try:
            evaluated(model.program, model.params, _sample(model.program, axes, batch, size, 0))
        except GraphrtError as error:
            errors.append(error)
        else:
            return size
    raise GraphrtError(f"Cannot free the batch: the model does not run on random inputs. {errors[0]}") from errors[0]


class _Freeing(Batching):
    def __init__(self, model: Model, axes: dict[str, int], batch: int, size: int) -> None:
        super().__init__(model, batch)
        self.axes, self.sample_size = axes, size
        weights = {name: np.asarray(array) for name, array in self.arrays.items()}
        self.single, self.other = (weights | _sample(model.program, axes, batch, size, seed) for seed in (1, 2))
        self.double = dict(self.single)
        self.from_data = set(axes)  # What depends on the samples' elements, and not only on their shapes.
        for name, axis in axes.items():
            self._note(name, Place(axis, batch))

    def rewrite(self, *, may_loop: bool) -> Model:
        program = self.flow.program
        name, axis = next(iter(self.axes.items()))
        self.size = self.op("shape", name, start=axis, end=axis + 1)
        self.double[self.size] = np.array([2 * self.batch])
        reads = Counter([*(name for op in program.ops for name in op.inputs), *self.flow.outputs])
        for op in program.ops:
            self.origin = op.origin
            self._step(op, may_loop)
            reads.subtract(op.inputs)
            for name in (name for name in op.inputs if not reads[name]):
                for values in (self.single, self.other, self.double):
                    values.pop(name, None)
        result = self._finished()
        self._check(result)
        return result

    def _step(self, op: Op, may_loop: bool) -> None:
        has_data = not self.from_data.isdisjoint(data_inputs(op))
        first = {op.outputs[0]: op.attrs["value"].array} if op.kind == "constant" else run_ops([op], self.single)
        self.single |= first
        self.other |= run_ops([op], self.other) if has_data else first
        if not has_data and all(self.is_unmoved(name) for name in op.inputs if name):
            self.double |= first
            return self.keep(op)
        if has_data:
            self.from_data.update(first)
            roles = SIGNATURES[op.kind].roles(len(op.inputs))
            if op.kind == "dynamic_quantize":
                raise GraphrtError(f"The {op.label} takes one range for the whole batch. Dequantize the model first.")
            if is_random(op) or any(r == "host" and n in self.from_data for n, r in zip(op.inputs, roles, strict=True)):
                raise GraphrtError(f"The {op.label} is random, or its results' sizes depend on the data. {_CUT}")
        repairs = [repair for repair in REPAIRS if repair is not looped or (may_loop and has_data)]
        start = len(self._ops)
        for repair in repairs:
            if repair(self, op) and self._holds(op, self._ops[start:], has_data):
                return None
            del self._ops[start:]
        if has_data:
            raise GraphrtError(f"The {op.label} mixes the samples, or treats them differently. {_CUT}")
        self.double |= run_ops([op], self.double)  # Arithmetic on sizes and positions, which grow with the batch.
        return self.keep(op)

    def _holds(self, op: Op, ops: list[Op], has_data: bool) -> bool:
        """Whether `ops` give for both samples what `op` gave for each. If so, note their results."""
        try:
            results = run_ops(ops, self.double)
        except GraphrtError:
            return False
        likely = [self.places[name].run for name in op.inputs if name in self.places]
        if op.kind in _RESHAPES and (place := self.places.get(op.inputs[0])):
            shapes = self.single[op.inputs[0]].shape, self.single[op.outputs[0]].shape
            likely = [found.run] if (found := after_reshape(shapes[0], place, shapes[1], self.batch)) else likely
        places = {}
        for name in filter(None, op.outputs):
            result, samples = results[name], (self.single[name], self.other[name])
            if isinstance(result, np.ndarray) and not (agree(result, samples[0]) and agree(result, samples[1])):
                if (place := place_in(result, samples, [*likely, self.batch])) is None:
                    return False
                places[name] = place
            elif has_data and isinstance(result, np.ndarray) and result.size and _may_hide(op):
                return False
        self.double |= {name: results[name] for name in op.outputs if name}
        for name, place in places.items():
            self._note(name, place)
        return True

    def _note(self, name: str, place: Place) -> None:
        """The samples' own results go on, so that differences in rounding never add up."""
        self.places[name] = place
        self.double[name] = joined([self.single[name], self.other[name]], place)

    def _finished(self) -> Model:
        program = self.flow.program
        name, axis = next(iter(self.axes.items()))
        old = (dict(program.inputs)[name].shape or ())[axis]
        batch = unused_name("batch", dim_names(program)) if isinstance(old, int) else old

        def freed(value: str, type_: TensorType) -> TensorType:
            place, shape = self.places.get(value), list(type_.shape or ())
            if place is None or place.axis >= len(shape) or not isinstance(shape[place.axis], int):
                return type_
            shape[place.axis] = batch if shape[place.axis] == self.batch else None
            return replace(type_, shape=tuple(shape))

        return self.finish(
            inputs=tuple(item._replace(type=freed(*item)) for item in program.inputs),
            outputs=tuple(item._replace(type=freed(item.value, item.type)) for item in program.outputs),
            metadata=without(program, ["batch"]).metadata,
        )

    def _check(self, result: Model) -> None:
        """Run the whole on new samples, in another order and number, and compare each with the old model's result."""
        program, count = self.flow.program, 3 if self.batch == 1 else 1
        samples = [_sample(program, self.axes, self.batch, self.sample_size, seed) for seed in range(3, 3 + count)]
        wanted = [evaluated(program, self.model.params, sample) for sample in samples]
        order = [2, 0, 1] if self.batch == 1 else [self.batch - 1, 0, 0][: 1 if self.batch == 3 else 3]

        def chosen(values: list[np.ndarray], place: Place | None) -> np.ndarray:
            if place is None:
                return values[0]
            whole, run = joined(values, place), place.run // self.batch
            positions = np.arange(whole.shape[place.axis]).reshape(-1, count * self.batch, run)
            return whole.take(positions[:, order].ravel(), place.axis)

        inputs = {name: chosen([sample[name] for sample in samples], self.places.get(name)) for name in samples[0]}
        found = evaluated(result.program, result.params, inputs)
        for name, value, _ in program.outputs:
            place, results = self.places.get(value), [outputs[name] for outputs in wanted]
            if value in self.from_data and isinstance(results[0], np.ndarray):
                divides = place is None or not place.run % self.batch
                if not (divides and _mostly_agree(found[name], chosen(results, place))):
                    raise GraphrtError(f"Output {name!r} depends on the other samples of its batch. {_CUT}")


_CUT = "Cut the model before that, or export it again with a dynamic batch."


def _may_hide(op: Op) -> bool:
    """Whether an op can drop the other samples, which goes unseen where the two that were drawn give the same."""
    return op.kind in ("gather", "slice", "gather_elements", "gather_nd") or op.kind.startswith("reduce_")


def _mostly_agree(found: np.ndarray, wanted: np.ndarray) -> bool:
    """Rounding may tip a few ties of an argmax."""
    if found.shape == wanted.shape and found.dtype.kind in "biu":
        return int(np.count_nonzero(found != wanted)) <= found.size // 1000
    return agree(found, wanted, slack=10)
