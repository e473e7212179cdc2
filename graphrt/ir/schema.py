"""Op signatures: all that the verifier, the passes and the edits know about each op.

An op states these facts where it is defined, and `tests/kernels/test_facts.py` holds each against its body.
"""

import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from operator import call
from typing import Any, Literal, NamedTuple, Protocol, Union, get_args, get_origin

from graphrt.errors import GraphrtError
from graphrt.ir.catalogue import FAMILIES
from graphrt.ir.program import Op, Program

Role = Literal["array", "static", "host", "shaped"]
READ: tuple[Role, ...] = ("array", "static", "host")
"""The roles of the operands whose elements an op reads."""
REQUIRED = inspect.Parameter.empty
Operands = str | bool
"""Some operands of an op: their names, with spaces between, or True for all that are ordinary arrays."""
Rule = Callable[..., Any]
"""A function of as many of an op's operands as it takes, and of the attributes that it names."""


class Call(Protocol):
    """An op, or a node that stands for one."""

    @property
    def kind(self) -> str: ...
    @property
    def inputs(self) -> Sequence[str]: ...
    @property
    def attrs(self) -> Mapping[str, Any]: ...


class Operand(NamedTuple):
    name: str
    role: Role
    optional: bool = False
    variadic: bool = False


class Attribute(NamedTuple):
    annotation: Any
    default: Any = REQUIRED


@dataclass(frozen=True, eq=False, repr=False)
class Signature:
    """An op that leaves a fact out gets the safe treatment."""

    name: str
    operands: tuple[Operand, ...]
    attributes: Mapping[str, Attribute]
    context: bool = False  # The kernel's first argument is a Context.
    builtin: bool = False  # Else a user has defined it.
    folds: bool = False  # Small constant operands are worked on at once, with NumPy, rather than compiled.
    effects: bool = False  # The op touches files: it is never dropped or reordered with another such op.
    random: bool = False  # The result depends on the seed of the run.
    jax_only: bool = False  # The built-in kernel does not work on NumPy arrays.
    validate: Callable[..., None] | None = None  # Takes all attributes, and refuses those that do not fit together.
    types: Rule | None = None  # From the operands' facts to the results'. It may raise where the op would fail.
    elementwise: bool = False  # The arrays broadcast, and each element of the result depends on the same one of each.
    reshapes: bool = False  # The result has the first operand's elements, in their order.
    shows: bool = False  # The result is a view of the first operand, as a weight that is turned or cut is.
    moves: Operands = False  # All results only copy elements of these, and their values do not decide which.
    picks: Operands = False  # The first result only copies elements of these, and their order decides which.
    only_if: Rule | None = None  # Takes the operands' names, and says whether `moves` and `picks` hold.
    continuous: Operands = False  # A small change of these changes the results a little.
    singular: bool = False  # The slope can be infinite or NaN at finite operands.
    stepwise: bool = False  # The slope is 0 wherever there is one.
    bounds: tuple[float, float] | None = None  # The result lies between them.
    reduces: bool = False  # It combines the elements along the axes in its second operand, and takes `keepdims`.
    spatial: bool = False  # The first operand and the result have a batch, channels and space, placed by `layout`.
    pools: bool = False  # It is spatial, has no weights, and keeps the channels apart.
    product: bool = False  # It sums products of its first two operands.
    quantized: bool = False  # It reads or gives codes.
    converts: bool = False  # It changes how numbers are stored, so the first operand's own dtype matters.
    mixes_floats: bool = False  # Its operands may be floats of several dtypes.
    passes_on: Rule | None = None  # The place from which on operands are the last arguments of its sub-programs.
    batch: Rule | None = None  # From the operands' facts to the op's lanes: see `ir.lanes`.
    stacked: Rule | None = None  # Takes a builder, names and facts; adds the op for arrays with one more first axis.

    @cached_property
    def casts(self) -> bool:
        """Whether the result has the first operand's numbers, as well as its dtype holds them."""
        return self.converts and self.elementwise

    @cached_property
    def views(self) -> bool:
        """Whether the result is still the first operand, as far as its purpose goes: cast, reshaped, turned or cut."""
        return self.reshapes or self.casts or self.shows

    def ask(self, rule: Rule, operands: Sequence[Any], attrs: Mapping[str, Any], *first: Any) -> Any:
        """Call one of this op's rules. An omitted operand is None."""
        count, needed, defaults = self._takes(rule)
        if len(operands) < needed:
            operands = (*operands, *(None,) * (needed - len(operands)))
        given = (*first, *operands)[:count] if first else operands[:count]
        if not (defaults and attrs):
            return rule(*given, **defaults)
        if len(defaults) == len(self.attributes):
            return rule(*given, **{**defaults, **attrs})
        return rule(*given, **{name: attrs.get(name, default) for name, default in defaults.items()})

    @cache  # noqa: B019  A signature lives as long as the process.
    def places(self, chosen: Operands, count: int) -> tuple[int, ...]:
        """Where those operands are, among `count`."""
        if isinstance(chosen, bool):
            return self.places_in(("array",), count) if chosen else ()
        last, names = len(self.operands) - 1, chosen.split()
        return tuple(at for at in range(count) if self.operands[min(at, last)].name in names)

    @cache  # noqa: B019
    def places_in(self, roles: tuple[Role, ...], count: int) -> tuple[int, ...]:
        """Where the operands with one of these roles are, among `count`."""
        return tuple(at for at, role in enumerate(self.roles(count)) if role in roles)

    @cache  # noqa: B019
    def _takes(self, rule: Rule) -> tuple[int | None, int, dict[str, Any]]:
        """How many operands a rule takes, how many there are, and its defaults."""
        code = rule.__code__  # `inspect.signature` would take longer than most rules' work on a whole model.
        named = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
        takes_all = code.co_flags & inspect.CO_VARKEYWORDS
        defaults = {name: item.default for name, item in self.attributes.items() if takes_all or name in named}
        count = None if code.co_flags & inspect.CO_VARARGS else code.co_argcount
        return count, sum(not operand.variadic for operand in self.operands), defaults

    @cached_property
    def has_programs(self) -> bool:
        return any(item.annotation is Program for item in self.attributes.values())

    @cached_property
    def is_pure(self) -> bool:
        """Its results follow from its operands alone, and it does nothing else."""
        return not (self.context or self.effects)

    def roles(self, count: int) -> tuple[Role, ...]:
        """The role of each of `count` operands."""
        return self._roles[:count] + self._roles[-1:] * (count - len(self._roles))

    @cached_property
    def _roles(self) -> tuple[Role, ...]:
        return tuple(operand.role for operand in self.operands)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {name: item.default for name, item in self.attributes.items() if item.default is not REQUIRED}

    @cached_property
    def checks(self) -> dict[str, Callable[[Any], bool]]:
        return {name: check_for(item.annotation) for name, item in self.attributes.items()}

    @cached_property
    def required(self) -> tuple[list[int], list[str]]:
        """The places of the operands, and the names of the attributes, that an op must have."""
        places = [index for index, item in enumerate(self.operands) if not (item.optional or item.variadic)]
        return places, [name for name in self.attributes if name not in self.defaults]

    def __str__(self) -> str:
        operands = [
            f"{'*' * item.variadic}{item.name}{'?' * item.optional}{'' if item.role == 'array' else ': ' + item.role}"
            for item in self.operands
        ]
        attrs = [f"{name}={self.defaults[name]!r}" if name in self.defaults else name for name in self.attributes]
        return f"{self.name}({', '.join(operands)}{'; ' * bool(attrs)}{', '.join(attrs)})"


OPAQUE = Signature("(opaque)", (Operand("operands", "array", variadic=True),), {})
"""What passes see of an op that a user's kernel could receive, and of a constant that callers may feed."""
HOMES = {kind: module for module, kinds in FAMILIES.items() for kind in kinds.split()}
"""The module that defines each built-in op."""
STAGED: dict[str, Callable[[], Signature]] = {}
"""What reads the signature of each op of `HOMES` whose module has been imported. A model uses few of a family's ops."""


class _Signatures(dict[str, Signature]):
    def __missing__(self, kind: str) -> Signature:
        """Import the op's family. One that the catalogue does not list yet may be in any of the same sort."""
        if kind in HOMES:
            import_module(HOMES[kind])
            return self.setdefault(kind, STAGED[kind]())
        if kind == OPAQUE.name:
            return OPAQUE
        for other in HOMES:
            if other.startswith("_") == str(kind).startswith("_"):
                self[other]
        if kind not in self:
            raise KeyError(kind)
        return self[kind]


SIGNATURES = _Signatures()
"""Looking an op up imports its family. `in`, `get` and iteration see only those that have been looked up."""


def every_signature() -> dict[str, Signature]:
    return {kind: SIGNATURES[kind] for kind in HOMES} | SIGNATURES


def signature_of(kind: str) -> Signature:
    try:
        return SIGNATURES[kind]
    except KeyError:
        import difflib

        close = difflib.get_close_matches(str(kind), SIGNATURES, n=1)
        advice = f"Did you mean {close[0]!r}? Otherwise install" if close else "Install"
        raise GraphrtError(
            f"There is no op named {kind!r}. {advice} the plugin that provides it, or define it with @graphrt.op."
        ) from None


def attributes_of(op: Call) -> dict[str, Any]:
    """The op's attributes, with the defaults filled in."""
    return {**SIGNATURES[op.kind].defaults, **op.attrs}


def operands_in(op: Call, *roles: Role) -> list[str]:
    """The op's operands in these roles, without omitted ones."""
    inputs = op.inputs
    return [inputs[at] for at in SIGNATURES[op.kind].places_in(roles, len(inputs)) if inputs[at]]


def moved(op: Call) -> list[int]:
    """The places of the operands whose elements the op only copies. Any elementwise function commutes with it."""
    signature = SIGNATURES[op.kind]
    return _present(op, signature.moves or signature.reshapes, signature.only_if)


def picked(op: Call) -> list[int]:
    """Those, or the ones that its first result chooses from by their order. An increasing function commutes with it."""
    signature = SIGNATURES[op.kind]
    return _present(op, signature.picks or signature.moves or signature.reshapes, signature.only_if)


def continuous_in(op: Call) -> list[int]:
    """The places of the operands of which a small change changes the results a little."""
    return _present(op, SIGNATURES[op.kind].continuous) or picked(op)


def first_passed_on(op: Call) -> int:
    """From this operand on, all go to the op's sub-programs as they are, as their last arguments."""
    signature = SIGNATURES[op.kind]
    return signature.ask(signature.passes_on, (), op.attrs) if signature.passes_on else len(op.inputs)


def _present(op: Call, chosen: Operands, condition: Rule | None = None) -> list[int]:
    signature = SIGNATURES[op.kind]
    if not chosen or (condition and not signature.ask(condition, op.inputs, op.attrs)):
        return []
    return [at for at in signature.places(chosen, len(op.inputs)) if op.inputs[at]]


def has_effects(op: Op) -> bool:
    return SIGNATURES[op.kind].effects or any(has_effects(inner) for sub in op.subprograms for inner in sub.ops)


def is_random(op: Op) -> bool:
    return SIGNATURES[op.kind].random or any(is_random(inner) for sub in op.subprograms for inner in sub.ops)


def check_for(annotation: Any) -> Callable[[Any], bool]:
    """A test of whether an attribute's value fits its annotation. A Literal lists the values that are supported."""
    if annotation is float:
        return lambda value: type(value) in (int, float)
    if annotation in (bool, int, str, type(None)):
        return lambda value: type(value) is annotation
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return args.__contains__
    checks = [check_for(item) for item in args] if origin in (Union, types.UnionType, tuple) else []
    if origin in (Union, types.UnionType):
        return lambda value: any(check(value) for check in checks)
    if origin is tuple and args[-1] is Ellipsis:
        return lambda value: isinstance(value, tuple) and all(map(checks[0], value))
    if origin is tuple:
        return lambda value: isinstance(value, tuple) and len(value) == len(checks) and all(map(call, checks, value))
    if isinstance(annotation, type) and annotation not in (Any, REQUIRED, list):
        return lambda value: isinstance(value, annotation)
    return lambda _: True
