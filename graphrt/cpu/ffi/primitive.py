"""One JAX primitive for every native kernel, for its derivative, and for that derivative's transpose.

Each is a `Form` with a body in plain JAX, which says what it means. A CPU executable calls the native handler instead.
All else is done with the body: other platforms, several devices, export, forward mode and higher derivatives.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from graphrt import native
from graphrt.kernels.base import Array, Ints

HANDLERS: dict[str, Any] = getattr(native.kernels, "XLA_HANDLERS", {})
ABSENT: Any = np.zeros(0, np.float32)  # In the place of an operand that is left out.
for _name, _handler in HANDLERS.items():
    jax.ffi.register_ffi_target(f"graphrt_{_name}", _handler, platform="cpu")


class Form:
    """A function from float32 arrays to a list of them. Its fields are the attributes of its handlers."""

    body: Any
    backward: Any = None  # (varied, *operands, last result, cotangent) -> gradients by operand, or None.
    rows: ClassVar[Ints] = ()  # The operands whose first axis is a batch, as is the results'.

    def takes(self, place: int, dtype: Any) -> bool:
        return bool(dtype == np.float32)

    def native(self, *operands: Any) -> list[Array]:
        return self.call("", _types(self, *operands), *operands)

    def saving(self) -> "Form":
        """The form whose last result is what `backward` needs, beside the operands."""
        return self

    def call(self, suffix: str, results: Sequence[Any], *operands: Any, **how: Any) -> list[Array]:
        """Call the handler in `native/xla/` that is named after this class.

        Each of the `results` is a type, or the shape of float32. An unwanted one has the shape (0,).
        """
        attrs = {
            key: x if isinstance(x, str) else np.float32(x) if isinstance(x, float) else np.array(x, np.int64).ravel()
            for key, x in vars(self).items()
        }
        types = [jax.ShapeDtypeStruct(y, np.float32) if isinstance(y, tuple) else _type_of(y) for y in results]
        return list(
            jax.ffi.ffi_call(f"graphrt_{type(self).__name__.lower()}{suffix}", types, **how)(*operands, **attrs)
        )

    def __call__(self, *operands: Array | None, fits: bool = True) -> Array:
        """The first result. Operands that the handlers cannot take go to the body."""
        types = [(place, jax.typeof(x)) for place, x in enumerate(operands) if x is not None]
        fits &= all(self.takes(i, t.dtype) and t.size and t.ndim <= 8 and t.sharding.mesh.empty for i, t in types)
        arrays = [ABSENT if x is None else x for x in operands]
        return (_form_p.bind(*arrays, form=self) if fits and HANDLERS else self.body(*arrays))[0]


@dataclass(frozen=True)
class _Slope(Form):
    """It takes a kernel's operands, its last result, and the tangents of the `varied` ones or else the cotangent."""

    kernel: Form
    varied: Ints
    transposed: bool

    def body(self, *operands: Any) -> list[Array]:
        count = 1 if self.transposed else len(self.varied)
        function, primals = _partial(self.kernel, operands[: -1 - count], self.varied)
        if self.transposed:
            return list(jax.vjp(lambda *args: function(*args)[0], *primals)[1](operands[-1]))
        return jax.jvp(function, primals, list(operands[-count:]))[1][:1]

    def native(self, *operands: Any) -> list[Array]:
        gradients = self.kernel.backward(self.varied, *operands) if self.transposed and self.kernel.backward else None
        return self.body(*operands) if gradients is None else [gradients[i] for i in self.varied]


def _type_of(x: Any) -> Any:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _types(form: Form, *operands: Any) -> list[Any]:
    if isinstance(form, _Slope):
        return [_type_of(operands[i]) for i in (form.varied if form.transposed else [-1 - len(form.varied)])]
    return _traced_types(form, *map(_type_of, operands))


@functools.lru_cache(1024)
def _traced_types(form: Form, *operands: Any) -> list[Any]:
    return list(jax.eval_shape(functools.partial(_exactly, form.body), *operands))


def _exactly(function: Callable[..., Sequence[Array]], *operands: Any) -> Sequence[Array]:
    """Rules are traced later than the program, under whatever the application has configured."""
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        return function(*operands)


def _partial(form: Form, operands: Sequence[Any], varied: Ints) -> tuple[Callable[..., Any], list[Any]]:
    """The body as a function of the `varied` operands alone, and those operands."""

    def function(*args: Any) -> Any:
        return _exactly(form.body, *(args[varied.index(i)] if i in varied else x for i, x in enumerate(operands)))

    return function, [operands[i] for i in varied]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, form: Form) -> tuple[list[Array], list[Any]]:
    """No body reads a saved result, so only the first result of a kernel needs a tangent."""
    varied = tuple(i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero and primals[i].size)
    tangents = [tangents[i] for i in varied]
    if isinstance(form, _Slope) or not varied:
        return jax.jvp(*_partial(form, primals, varied), tangents)
    saved = _form_p.bind(*primals, form=form.saving())
    results = saved[: len(_types(form, *primals))]
    first = _form_p.bind(*primals, saved[-1], *tangents, form=_Slope(form, varied, False))
    return results, first + [ad.Zero(jax.typeof(result)) for result in results[1:]]


def _transpose(cotangents: Sequence[Any], *operands: Any, form: Form) -> list[Array | None]:
    linear = tuple(i for i, x in enumerate(operands) if ad.is_undefined_primal(x))
    cotangents = [*map(ad.instantiate_zeros, cotangents)]
    if isinstance(form, _Slope) and not form.transposed:
        known = len(operands) - len(form.varied)
        pullback = _Slope(form.kernel, tuple(form.varied[i - known] for i in linear), True)
        gradients = _form_p.bind(*operands[:known], *cotangents, form=pullback)
    else:
        zeros = [jax.numpy.zeros(x.aval.shape, x.aval.dtype) if i in linear else x for i, x in enumerate(operands)]
        function, primals = _partial(form, zeros, linear)
        gradients = jax.vjp(function, *primals)[1](cotangents)
    return [gradients[linear.index(i)] if i in linear else None for i in range(len(operands))]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, form: Form) -> tuple[Sequence[Array], list[int]]:
    """The new axis joins the batch if it can. Else a loop is faster than XLA only for windows."""
    mapped = {i: jax.numpy.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}

    def with_items(items: dict[int, Array]) -> Any:
        return _form_p.bind(*(items.get(i, x) for i, x in enumerate(operands)), form=form)

    if mapped.keys() == {i for i in form.rows if operands[i].size} and (count := len(mapped[0])):
        merged = with_items({i: x.reshape(-1, *x.shape[2:]) for i, x in mapped.items()})
        results: Any = [y.reshape(count, -1, *y.shape[1:]) for y in merged]
    elif getattr(getattr(form, "kernel", form), "window", ()):
        results = jax.lax.map(with_items, mapped)
    else:
        results = _exactly(jax.vmap(form.body, tuple(axes)), *operands)
    return results, [0] * len(results)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, form: Form, on_cpu: bool = False) -> Any:
    module = context.module_context
    on_cpu &= getattr(module.axis_context, "num_devices", 0) == 1 and not module.lowering_parameters.for_export
    return mlir.lower_fun(functools.partial(_exactly, form.native if on_cpu else form.body))(context, *operands)


@functools.partial(jax.jit, static_argnames="form")
def _compiled(*operands: Any, form: Form) -> Any:
    return _form_p.bind(*operands, form=form)


def _eagerly(*operands: Any, form: Form) -> Any:
    """A handler runs only in compiled code. JAX's debugging modes would undo the jit, and so come back here."""
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _compiled(*operands, form=form)
    for what, sought, test in (("nan", jax.debug_nans.value, np.isnan), ("inf", jax.debug_infs.value, np.isinf)):
        if sought and any(test(result).any() for result in (results if isinstance(form, _Slope) else results[:1])):
            raise FloatingPointError(f"invalid value ({what}) encountered in {form}")
    return results


_form_p = Primitive("graphrt_native")
_form_p.multiple_results = True
_form_p.def_impl(_eagerly)
_form_p.def_abstract_eval(lambda *xs, form: [jax.core.ShapedArray(y.shape, y.dtype) for y in _types(form, *xs)])
mlir.register_lowering(_form_p, _lower)
mlir.register_lowering(_form_p, functools.partial(_lower, on_cpu=True), platform="cpu")
ad.primitive_jvps[_form_p], ad.primitive_transposes[_form_p] = _jvp, _transpose
batching.primitive_batchers[_form_p] = _batch
