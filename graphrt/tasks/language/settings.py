"""A language model's part of the recipe, from the files of transformers and onnxruntime-genai."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphrt.errors import GraphrtError
from graphrt.tasks.data.texts import text_for
from graphrt.tasks.ecosystems import files
from graphrt.tasks.fields import FLAG, changed, checked, holding, list_of, text, whole
from graphrt.tasks.options import Options
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import Source

NAME = "language_model"
NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_NO_LIMIT = 2**31  # Files have such a number for a context that they do not know.


@dataclass(frozen=True)
class Settings:
    end_tokens: tuple[int, ...] = holding(list_of(whole(0), 0, 1000), ())
    context: int | None = holding(whole(1))  # The most tokens of a prompt and its answer.
    chat_template: str | None = holding(text(200_000))
    bos_token: str | None = holding(text())  # These four are the template's variables.
    eos_token: str | None = holding(text())
    pad_token: str | None = holding(text())
    unk_token: str | None = holding(text())
    completes: bool = holding(FLAG, False)  # It was tuned on plain prompts, so the command's prompt is one too.


def settings_in(recipe: Recipe) -> Settings:
    return checked(Settings, recipe.settings, "language model setting")


def recipe_of(source: Source, options: Options) -> Recipe:
    """The stored one. Else the files beside the tokenizer and the model have it."""
    words = replace(text_for(source, options), max_length=options.max_length)
    if source.recipe.task == NAME and source.recipe.settings:
        return replace(source.recipe, text=words)
    with files.understanding(f"A file beside {options.tokenizer or source.path}"):
        settings = checked(Settings, _read([options.tokenizer, source.path]), "language model setting")
    return Recipe(NAME, settings=changed(settings), text=words)


def _read(places: list[Path | None]) -> dict[str, Any]:
    def found(name: str) -> Path | None:
        return next(filter(None, (files.beside(place, name) for place in places)), None)

    config: dict[str, Any] = {}
    with suppress(GraphrtError):  # Many programs have a config.json.
        config = files.read_config(found("config.json"))
    tokenizer = files.read_config(found("special_tokens_map.json")) | files.read_config(found("tokenizer_config.json"))
    generation = files.read_config(found("generation_config.json"))
    genai = files.read_config(found("genai_config.json")).get("model", {})
    ends = [part.get("eos_token_id") for part in (generation, genai, config)]
    ends = [end for each in ends for end in (each if isinstance(each, list) else [each]) if end is not None]
    limits = [genai.get("context_length"), *map(config.get, ("max_position_embeddings", "n_positions"))]
    limits = [int(limit) for limit in (*limits, tokenizer.get("model_max_length")) if limit and limit < _NO_LIMIT]
    template = tokenizer.get("chat_template") or files.read_config(found("chat_template.json")).get("chat_template")
    if isinstance(template, list):
        template = {item["name"]: item["template"] for item in template}["default"]
    named = {name: tokenizer.get(name) for name in NAMED_TOKENS}
    return {
        "end_tokens": list(dict.fromkeys(ends)),
        "context": next(iter(limits), None),
        "chat_template": files.read_text(path) if (path := found("chat_template.jinja")) else template,
        **{name: token["content"] if isinstance(token, dict) else token for name, token in named.items()},
    }
