"""The recipe of a model that has none stored, from its metadata and the files beside it. One reader for each library.

A reader yields (where it read, fields of `Recipe`), and raises an error that names a setting which we cannot follow.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from graphrt.errors import GraphrtError
from graphrt.ir.metadata import PREPROCESSING, TASK
from graphrt.tasks.recipe import Recipe, read_recipe, text_with


@dataclass(frozen=True)
class Found:
    recipe: Recipe
    origins: Mapping[str, str] = field(default_factory=dict)  # Where each field of the recipe was read.
    refusal: GraphrtError | None = None  # Why preprocessing that a file describes is not in the recipe.


def recipe_around(path: Path | None, metadata: Mapping[str, str], readers: Sequence[Any] = ()) -> Found:
    """The stored recipe, or else what the libraries' files say. The first to give a field wins."""
    from graphrt.tasks.ecosystems import paddle

    metadata = {**(paddle.stored_beside(path) if path else {}), **metadata}
    stored = read_recipe(metadata)
    if PREPROCESSING in metadata or TASK in metadata:
        return Found(stored, dict.fromkeys(("picture", "text"), "the model's recipe"))
    from graphrt.tasks.ecosystems import hugging_face, sentence_transformers, timm, ultralytics

    first = [] if "labels" in metadata else [ultralytics, timm]  # What was tuned before recipes went by neither.
    readers = readers or [*first, sentence_transformers, hugging_face, paddle]
    fields: dict[str, Any] = {
        name: getattr(stored, name) for name in ("classes", "characters") if getattr(stored, name)
    }
    words, origins, refusal = dict[str, Any](), dict[str, str](), None
    for reader in readers:
        try:
            for origin, part in reader.read(path, metadata):
                words = part.pop("text", {}) | words
                origins = dict.fromkeys(part, str(origin)) | origins
                fields = {name: value for name, value in part.items() if value} | fields
        except GraphrtError as error:
            refusal = refusal or error
    if "labels" in metadata:
        fields.pop("task", None)
    recipe = Recipe(**fields)
    if words:
        recipe = replace(recipe, text=text_with(words.pop("tokenizer", ""), words))
    return Found(recipe, origins, refusal)
