"""A model, with all that it and the files beside it say about its recipe."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphrt.convert.sniff import find_program_file
from graphrt.errors import GraphrtError
from graphrt.model import Model, load
from graphrt.tasks.ecosystems import Found, recipe_around
from graphrt.tasks.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Source:
    model: Model
    path: Path | None  # The file of its program, if it has one.
    found: Found
    given: Any = None  # The name that it was opened by, unless it came as a Model.
    probes: dict[Any, Any] = field(default_factory=dict)  # What `outputs.probe` has seen.
    early: bool = False  # Whether a run of 0.1.0 goes on with it. See migration.py.

    @property
    def recipe(self) -> Recipe:
        """As far as it is known. Flags have no part in it."""
        return self.found.recipe


def open_source(model: Any, loading: Mapping[str, Any]) -> Source:
    """`model` is a Model, or what `graphrt.load` takes. `loading` holds arguments of that."""
    given = None if isinstance(model, Model) else model
    if isinstance(model, Model):
        path = model._file
        if loading:
            model = variant(model, **({"executor": "auto"} if "device" in loading else {}) | dict(loading))
    elif isinstance(model, str | os.PathLike):
        model, path = load(model, **loading), find_program_file(model)
    else:
        raise GraphrtError(f"The model must be a path or a Model, but is a {type(model).__name__}.")
    return Source(model, path, recipe_around(path, model.metadata), given)


def variant(model: Model, program: Any = None, params: Any = None, **settings: Any) -> Model:
    """`model` with another program, other parameters or other arguments of `Model`."""
    program, values = program or model.program, model.params | dict(params or {})
    own = {param.name: values[param.name] for param in program.params}
    unpadded = {"device": model.device, "buckets": None, "pad_values": None}
    return Model(program, own, **model._settings | unpadded | settings)  # type: ignore[arg-type]
