"""The kernel table: (op, target, dtype, layout) -> function."""

import inspect
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple, TypeVar, Union, get_args, get_origin, overload

from graphrt.errors import GraphrtError
from graphrt.forks import Lock
from graphrt.ir import dtype_name
from graphrt.ir.facts import fact_of, to_type
from graphrt.ir.inference import results_of
from graphrt.ir.schema import HOMES, REQUIRED, SIGNATURES, STAGED, Attribute, Operand, Role, Signature, signature_of
from graphrt.ir.sizes import differ
from graphrt.kernels.base import Context, Layout
from graphrt.kernels.operands import dtype_for

ANY = "any"
NATIVE = "cpu:native"  # The target of the C++ kernels. No device can have this name, so it takes no key from users.
F = TypeVar("F", bound=Callable[..., Any])


class Key(NamedTuple):
    target: str = ANY
    dtype: str = ANY
    layout: str = ANY

    def __str__(self) -> str:
        return "/".join(self)


@dataclass(eq=False, repr=False)
class Kernel:
    op: str
    key: Key
    function: Callable[..., Any]
    builtin: bool

    @property
    def name(self) -> str:
        return f"{_module(self.function)}.{getattr(self.function, '__name__', type(self.function).__name__)}"

    @cached_property
    def attributes(self) -> frozenset[str]:
        """Those that the function takes."""
        parameters = inspect.signature(self.function).parameters
        takes_all = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
        return frozenset(name for name in SIGNATURES[self.op].attributes if takes_all or name in parameters)

    def __call__(self, args: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """Call the function. It may leave out an attribute only while that has its default value."""
        defaults = SIGNATURES[self.op].defaults
        for name in attrs.keys() - self.attributes:
            if attrs[name] != defaults.get(name, REQUIRED):
                raise GraphrtError(
                    f"The kernel {self.name} ({self.key}) does not take {name}={attrs[name]!r}. "
                    f"Give it a keyword parameter named {name!r}."
                )
        result = self.function(*args, **{name: attrs[name] for name in self.attributes})
        return result if self.builtin or result is NotImplemented else self._typed(result, args, attrs)

    def _typed(self, result: Any, args: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """A user's result as the op's type rule has it, on which the passes have relied."""
        signature = SIGNATURES[self.op]
        operands = args[signature.context :]
        facts = results_of(self.op, attrs, list(map(fact_of, operands, signature.roles(len(operands)))))
        results = list(result) if isinstance(result, tuple) else [result]
        for index, (fact, value) in enumerate(zip(facts, results, strict=False)):
            if not hasattr(value, "astype"):
                continue
            found = fact_of(value).shape
            if fact.shape is not None and (len(found) != len(fact.shape) or any(map(differ, found, fact.shape))):
                raise GraphrtError(
                    f"The kernel {self.name} ({self.key}) gave the shape {list(value.shape)}, "
                    f"but the op's type rule says {to_type(fact)}. Mend the kernel, or that rule."
                )
            if fact.dtype not in (None, "string") and fact.dtype != value.dtype.name:
                results[index] = value.astype(dtype_for(fact.dtype))
        return tuple(results) if isinstance(result, tuple) else results[0]


KERNELS: defaultdict[str, dict[Key, Kernel]] = defaultdict(dict)
"""An op's own kernel is here once its signature has been looked up."""
PUBLIC_FACTS = (
    *("types", "elementwise", "reshapes", "shows", "moves", "picks", "only_if", "continuous", "singular", "stepwise"),
    *("bounds", "reduces", "spatial", "pools", "product", "quantized", "converts", "mixes_floats", "batch"),
)
_lock = Lock()
_generation = 0


def generation() -> int:
    """A number that changes with the users' kernels. Plans made under another number must be checked again."""
    return _generation


def _changed() -> None:
    global _generation
    _generation += 1


@overload
def op(function: F, /) -> F: ...
@overload
def op(*, name: str | None = None, **facts: Any) -> Callable[[F], F]: ...
def op(function: Any = None, /, *, name: str | None = None, **facts: Any) -> Any:
    """Define a built-in op, whose body runs on JAX and on NumPy. `facts` are fields of `Signature`."""
    define = partial(_define, name=name, facts=facts, builtin=True)
    return define if function is None else define(function)


def public_op(function: Any = None, /, *, name: str | None = None, **facts: Any) -> Any:
    """Define a new op. Positional parameters are its operands, keyword-only ones its attributes.

    The function becomes the op's any/any/any kernel. It returns one value, or a tuple of them. The op's name is the
    function's, without a trailing underscore. `facts` say what passes and edits may rely on, such as its `types`.
    """
    for fact, value in facts.items():
        if fact not in PUBLIC_FACTS:
            raise GraphrtError(f"An op has no fact named {fact!r}. It may state: {', '.join(PUBLIC_FACTS)}.")
        if fact in ("types", "only_if", "batch") and not inspect.isfunction(value):
            raise GraphrtError(f"`{fact}` must be a plain function or a lambda, but is {value!r}.")
    define = partial(_define, name=name, facts=facts, builtin=False)
    return define if function is None else define(function)


def _define(function: F, name: str | None, facts: dict[str, Any], builtin: bool) -> F:
    kind = name or function.__name__.rstrip("_")
    read = partial(_signature, kind, function, builtin, facts)
    signature = None if kind in HOMES else read()
    with _lock():
        if kind in SIGNATURES or kind in (STAGED if builtin else HOMES):
            raise GraphrtError(
                f"The op {kind!r} exists already. Choose another name, or add a kernel with @graphrt.kernel."
            )
        _register(kind, Key(), builtin, function)
        if signature:
            SIGNATURES[kind] = signature
        else:
            STAGED[kind] = read
    return function


def _signature(kind: str, function: Callable[..., Any], builtin: bool, facts: dict[str, Any]) -> Signature:
    signature = Signature(kind, *_read_signature(function), builtin, **facts)
    for fact in ("moves", "picks", "continuous"):
        named = getattr(signature, fact)
        if not isinstance(named, bool) and not {item.name for item in signature.operands} >= set(str(named).split()):
            raise GraphrtError(f"`{fact}` is True, or names of operands of {signature} in one string, not {named!r}.")
    return signature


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
    key = Key(target, ANY if isinstance(dtype, str) and dtype == ANY else dtype_name(dtype), layout.lower())
    return partial(_register, op, key, False)


def native_kernel(op: str, dtype: str = "float32") -> Callable[[F], F]:
    """Register the function that binds a C++ kernel to an op: see `cpu.direct.binding`. No family is imported."""
    return partial(_register, op, Key(NATIVE, dtype), True)


def _register(op: str, key: Key, builtin: bool, function: F) -> F:
    with _lock():
        if key in KERNELS[op]:
            raise GraphrtError(
                f"The op {op!r} has a kernel for {key} already: {KERNELS[op][key].name}. "
                "A kernel is never replaced. Use a more specific key, or a device of your own."
            )
        KERNELS[op] = KERNELS[op] | {key: Kernel(op, key, function, builtin)}
        if not builtin:
            _changed()
    return function


def candidates(op: str, targets: Sequence[str], dtype: str, layout: str) -> list[Kernel]:
    """The kernels that fit, most specific first: by target in the order given, then by dtype, then by layout."""
    table = KERNELS[op]
    keys = dict.fromkeys(Key(t, d, la) for t in targets for d in (dtype, ANY) for la in (layout, ANY))
    return [table[key] for key in keys if key in table]


@contextmanager
def transaction() -> Iterator[None]:
    """Keep the users' ops and kernels that are registered inside only if the block ends without an exception."""
    before = dict(KERNELS)
    try:
        yield
    except BaseException:
        with _lock():
            for kind, table in list(KERNELS.items()):
                KERNELS[kind] = {
                    key: item for key, item in table.items() if item.builtin or key in before.get(kind, ())
                }
                if not KERNELS[kind]:
                    del KERNELS[kind]
                    SIGNATURES.pop(kind, None)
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
