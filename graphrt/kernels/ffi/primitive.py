"""One JAX primitive for every native kernel, for its derivative, and for that derivative's transpose.

Each is a `Form` with a body in plain JAX, which says what it means. A CPU executable calls the native handler instead.
All else is done with the body: other platforms, several devices, export, forward mode and higher derivatives.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from graphrt import native
from graphrt.kernels.base import Array, Ints

HANDLERS: dict[str, Any] = getattr(native.kernels, "XLA_HANDLERS", {})
ABSENT: Any = np.zeros(0, np.float32)
"""In the place of an operand that is left out, or of a result that is not wanted."""


class Form:
    """A function from float32 arrays to a list of them. It is hashable."""

    rows: Ints = ()  # The operands whose first axis is a batch, as is the results'.
    loops = False  # Under `vmap`, a native call for each item beats the body.

    def body(self, *operands: Any) -> list[Array]:
        raise NotImplementedError

    def shapes(self, *operands: Any) -> list[Ints]:
        return [operands[0].shape]

    def native(self, *operands: Any) -> Sequence[Array]:
        return self.body(*operands)

    def saving(self) -> "Form":
        """The form whose last result is what `backward` needs, beside the operands."""
        return self

    def backward(self, varied: Ints, *operands: Any) -> Sequence[Array] | None:
        """Gradients by operand, right for those in `varied`. `operands` end with the saved result and the cotangent."""
        raise NotImplementedError

    def __call__(self, *operands: Array | None) -> Array:
        """The first result. Operands that the handlers cannot take go to the body."""
        types = [jax.typeof(x) for x in operands if x is not None]
        fits = HANDLERS and all(t.dtype == np.float32 and t.size and t.ndim <= 8 for t in types)
        fits = fits and all(t.sharding.mesh.empty for t in types)
        return (functools.partial(_bind, self) if fits else self.body)(*(ABSENT if x is None else x for x in operands))[
            0
        ]


@dataclass(frozen=True)
class _Tangent(Form):
    """Its operands are those of the kernel, the saved result, and the tangents of the `varied` operands."""

    kernel: Form
    varied: Ints

    def shapes(self, *operands: Any) -> list[Ints]:
        return [operands[-1 - len(self.varied)].shape]

    def body(self, *operands: Any) -> list[Array]:
        count = len(self.varied)
        return jax.jvp(*_partial(self.kernel, operands[: -1 - count], self.varied), list(operands[-count:]))[1][:1]


@dataclass(frozen=True)
class _Pullback(Form):
    """Its operands are those of the kernel, the saved result, and the cotangent."""

    kernel: Form
    varied: Ints

    @property
    def loops(self) -> bool:  # type: ignore[override]
        return self.kernel.loops

    def shapes(self, *operands: Any) -> list[Ints]:
        return [operands[i].shape for i in self.varied]

    def body(self, *operands: Any) -> list[Array]:
        function, primals = _partial(self.kernel, operands[:-2], self.varied)
        return list(jax.vjp(lambda *args: function(*args)[0], *primals)[1](operands[-1]))

    def native(self, *operands: Any) -> Sequence[Array]:
        gradients = self.kernel.backward(self.varied, *operands)
        return self.body(*operands) if gradients is None else [gradients[i] for i in self.varied]


def handler(name: str, shapes: Sequence[Ints], *operands: Any, aliases: Any = None, **attrs: Any) -> list[Array]:
    """Call a handler in `native/xla/`. Attributes become float32, text, or arrays of int64."""
    for key, value in attrs.items():
        if not isinstance(value, str):
            attrs[key] = np.float32(value) if isinstance(value, float) else np.array(value, np.int64).ravel()
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return list(jax.ffi.ffi_call(_registered(name), results, input_output_aliases=aliases)(*operands, **attrs))


@functools.cache
def _registered(name: str) -> str:
    jax.ffi.register_ffi_target(f"graphrt_{name}", HANDLERS[name], platform="cpu")
    return f"graphrt_{name}"


def register_handlers() -> None:
    """An executable from the disk cache needs them, though nothing was lowered."""
    for name in HANDLERS:
        _registered(name)


def _bind(form: Form, *operands: Any) -> list[Array]:
    return _form_p.bind(*operands, form=form)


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
    if isinstance(form, _Tangent | _Pullback) or not varied:
        return jax.jvp(*_partial(form, primals, varied), tangents)
    saved = _bind(form.saving(), *primals)
    results = saved[: len(form.shapes(*primals))]
    first = _bind(_Tangent(form, varied), *primals, saved[-1], *tangents)
    return results, first + [ad.Zero(jax.typeof(result)) for result in results[1:]]


def _transpose(cotangents: Sequence[Any], *operands: Any, form: Form) -> list[Array | None]:
    linear = tuple(i for i, x in enumerate(operands) if ad.is_undefined_primal(x))
    cotangents = [*map(ad.instantiate_zeros, cotangents)]
    if isinstance(form, _Tangent):
        known = len(operands) - len(form.varied)
        pullback = _Pullback(form.kernel, tuple(form.varied[i - known] for i in linear))
        gradients = _bind(pullback, *operands[:known], *cotangents)
    else:
        zeros = [jnp.zeros(x.aval.shape, np.float32) if i in linear else x for i, x in enumerate(operands)]
        function, primals = _partial(form, zeros, linear)
        gradients = jax.vjp(function, *primals)[1](cotangents)
    return [gradients[linear.index(i)] if i in linear else None for i in range(len(operands))]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, form: Form) -> tuple[Sequence[Array], list[int]]:
    mapped = {i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
    count = len(next(iter(mapped.values())))

    def with_items(items: dict[int, Array]) -> list[Array]:
        return _bind(form, *(items.get(i, x) for i, x in enumerate(operands)))

    if count and mapped.keys() == {i for i in form.rows if operands[i].size}:
        merged = with_items({i: x.reshape(-1, *x.shape[2:]) for i, x in mapped.items()})
        results: Sequence[Array] = [y.reshape(count, -1, *y.shape[1:]) for y in merged]
    elif form.loops:
        results = jax.lax.map(with_items, mapped)
    else:
        results = _exactly(jax.vmap(form.body, tuple(axes)), *operands)
    return results, [0] * len(results)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, form: Form, on_cpu: bool = False) -> Any:
    module = context.module_context
    alone = getattr(module.axis_context, "num_devices", 0) == 1 and not module.lowering_parameters.for_export
    return mlir.lower_fun(functools.partial(_exactly, form.native if on_cpu and alone else form.body))(
        context, *operands
    )


_form_p = Primitive("graphrt_native")
_form_p.multiple_results = True
_form_p.def_impl(jax.jit(lambda *operands, form: _bind(form, *operands), static_argnames="form"))
_form_p.def_abstract_eval(lambda *xs, form: [jax.core.ShapedArray(s, np.float32) for s in form.shapes(*xs)])
mlir.register_lowering(_form_p, _lower)
mlir.register_lowering(_form_p, functools.partial(_lower, on_cpu=True), platform="cpu")
ad.primitive_jvps[_form_p] = _jvp
ad.primitive_transposes[_form_p] = _transpose
batching.primitive_batchers[_form_p] = _batch
