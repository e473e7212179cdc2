"""Which ops a user's kernel could receive. Passes leave those as they are, and add none."""

from collections.abc import Callable, Iterable

Held = Callable[[str, str | None, str], bool]
"""Takes an op's kind, the dtype of its first operand if that is known, and its layout."""


class Claims:
    """The `Held` for these keys of kernels: an op, a dtype or "any", and a layout or "any"."""

    def __init__(self, keys: Iterable[tuple[str, str, str]] = ()) -> None:
        self._keys: dict[str, list[tuple[str, str]]] = {}
        for kind, dtype, layout in keys:
            self._keys.setdefault(kind, []).append((dtype, layout))

    @staticmethod
    def on(*kinds: str) -> "Claims":
        return Claims((kind, "any", "any") for kind in kinds)

    def __call__(self, kind: str, dtype: str | None = None, layout: str = "nchw") -> bool:
        return kind in self._keys and any(
            (dtype is None or taken in ("any", dtype)) and placed in ("any", layout)
            for taken, placed in self._keys[kind]
        )

    def __bool__(self) -> bool:
        return bool(self._keys)
