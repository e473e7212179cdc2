"""The kernel table: (op, target, dtype, layout) -> function."""

import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar, Union, get_args, get_origin, overload

from graphrt.errors import GraphrtError
from graphrt.forks import Lock
from graphrt.ir import dtype_name
from graphrt.ir.schema import REQUIRED, SIGNATURES, Attribute, Operand, Role, Signature, signature_of
from graphrt.kernels.base import Context, Layout

ANY = "any"
NATIVE = "cpu:native"  # The target of the C++ kernels. No device can have this name, so it takes no key from users.
F = TypeVar("F", bound=Callable[..., Any])


class Key(NamedTuple):
    target: str = ANY
    dtype: str = ANY
    layout: str = ANY

    def __str__(self) -> str:
        return "/".join(self)


@dataclass(frozen=True)
class Kernel:
    op: str
    key: Key
    function: Callable[..., Any]
    attributes: frozenset[str]  # Those that the function takes.
    builtin: bool

    @property
    def name(self) -> str:
        return f"{_module(self.function)}.{getattr(self.function, '__name__', type(self.function).__name__)}"

    def __call__(self, args: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """Call the function. It may leave out an attribute only while that has its default value."""
        defaults = SIGNATURES[self.op].defaults
        for name in attrs.keys() - self.attributes:
            if attrs[name] != defaults.get(name, REQUIRED):
                raise GraphrtError(
                    f"The kernel {self.name} ({self.key}) does not take {name}={attrs[name]!r}. "
                    f"Give it a keyword parameter named {name!r}."
                )
        return self.function(*args, **{name: attrs[name] for name in self.attributes})


KERNELS: dict[str, dict[Key, Kernel]] = {}
_lock = Lock()
_generation = 0


def generation() -> int:
    """A number that changes with the table. Plans made under another number must be checked again."""
    return _generation


def _changed() -> None:
    global _generation
    _generation += 1


@overload
def op(function: F, /) -> F: ...
@overload
def op(
    *,
    name: str | None = None,
    folds: bool = False,
    effects: bool = False,
    random: bool = False,
    jax_only: bool = False,
    validate: Callable[..., None] | None = None,
) -> Callable[[F], F]: ...
def op(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    folds: bool = False,
    effects: bool = False,
    random: bool = False,
    jax_only: bool = False,
    validate: Callable[..., None] | None = None,
) -> Any:
    """`public_op`, with the flags of `Signature`, which only built-in ops can use."""

    def define(function: F) -> F:
        kind = name or function.__name__.rstrip("_")
        operands, attributes, context = _read_signature(function)
        with _lock():
            if kind in SIGNATURES:
                raise GraphrtError(
                    f"The op {kind!r} exists already. Choose another name, or add a kernel with @graphrt.kernel."
                )
            SIGNATURES[kind] = Signature(
                kind, operands, attributes, context, folds, effects, random, jax_only, validate
            )
            KERNELS[kind] = {}
            return kernel(kind)(function)

    return define if function is None else define(function)


def public_op(function: Any = None, /, *, name: str | None = None) -> Any:
    """Define a new op. Positional parameters are its operands, keyword-only ones its attributes.

    The function becomes the op's any/any/any kernel. It returns one value, or a tuple of them. The op's name is the
    function's, without a trailing underscore.
    """
    return op(name=name) if function is None else op(name=name)(function)


def kernel(op: str, target: str = ANY, dtype: Any = ANY, layout: str = ANY) -> Callable[[F], F]:
    """Register a kernel for an op that exists, under a key that is free.

    `dtype` is that of the first operand. A kernel that returns NotImplemented hands over to the next candidate.
    """
    if not isinstance(op, str):
        raise GraphrtError("@graphrt.kernel needs the op's name, as in @graphrt.kernel('relu', target='cpu').")
    signature_of(op)
    if not isinstance(layout, str) or layout.lower() not in (ANY, *get_args(Layout)):
        raise GraphrtError(f"{layout!r} is not a layout. Use 'nchw', 'nhwc' or 'any'.")
    if not isinstance(target, str) or not target or ":" in target or _is_misspelt(target):
        raise GraphrtError(f"{target!r} is not a target. Use 'cpu', 'gpu', 'any' or the name of a custom device.")
    return _registering(
        op, Key(target, ANY if isinstance(dtype, str) and dtype == ANY else dtype_name(dtype), layout.lower())
    )


def native_kernel(op: str, dtype: str = "float32") -> Callable[[F], F]:
    """Register the function that binds a C++ kernel to an op: see `cpu.direct.binding`."""
    return _registering(op, Key(NATIVE, dtype))


def _registering(op: str, key: Key) -> Callable[[F], F]:
    signature = SIGNATURES[op]

    def register(function: F) -> F:
        parameters = inspect.signature(function).parameters
        takes_all = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
        attributes = frozenset(name for name in signature.attributes if takes_all or name in parameters)
        with _lock():
            if key in KERNELS[op]:
                raise GraphrtError(
                    f"The op {op!r} has a kernel for {key} already: {KERNELS[op][key].name}. "
                    "A kernel is never replaced. Use a more specific key, or a device of your own."
                )
            builtin = _module(function).startswith("graphrt.")
            KERNELS[op] = KERNELS[op] | {key: Kernel(op, key, function, attributes, builtin)}
            _changed()
        return function

    return register


def candidates(op: str, targets: Sequence[str], dtype: str, layout: str) -> list[Kernel]:
    """The kernels that fit, most specific first: by target in the order given, then by dtype, then by layout."""
    table = KERNELS[op]
    keys = dict.fromkeys(Key(t, d, la) for t in targets for d in (dtype, ANY) for la in (layout, ANY))
    return [table[key] for key in keys if key in table]


@contextmanager
def transaction() -> Iterator[None]:
    """Keep the ops and kernels registered inside only if the block ends without an exception."""
    with _lock():
        before = dict(KERNELS)
        try:
            yield
        except BaseException:
            for kind in KERNELS.keys() - before.keys():
                del KERNELS[kind], SIGNATURES[kind]
            KERNELS.update(before)
            _changed()
            raise


def _is_misspelt(target: str) -> bool:
    """No device can have such a name, so the kernel would never run."""
    return target not in ("cpu", "gpu", ANY) and target.lower() in ("cpu", "gpu", "cuda", ANY)


def _module(function: Callable[..., Any]) -> str:
    return getattr(function, "__module__", None) or "?"


def _read_signature(function: Callable[..., Any]) -> tuple[tuple[Operand, ...], dict[str, Attribute], bool]:
    operands, attributes, context = [], {}, False
    for item in inspect.signature(function, eval_str=True).parameters.values():
        if item.annotation is Context:
            context = True
        elif item.kind is item.KEYWORD_ONLY:
            attributes[item.name] = Attribute(item.annotation, item.default)
        elif item.kind is not item.VAR_KEYWORD:
            optional, variadic = item.default is not item.empty, item.kind is item.VAR_POSITIONAL
            operands.append(Operand(item.name, _role(item.annotation), optional, variadic))
    return tuple(operands), attributes, context


def _role(annotation: Any) -> Role:
    if get_origin(annotation) in (Union, types.UnionType):
        annotation = get_args(annotation)[0]
    return get_args(annotation)[1] if get_origin(annotation) is Annotated else "array"
