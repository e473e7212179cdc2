"""Continuing texts and answering in chats. `language/` has the parts."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.tasks.examples import Example, Examples
from graphrt.tasks.language.decoder import PIECE, Decoder
from graphrt.tasks.language.examples import examples_in, perplexity_report, prompts_in
from graphrt.tasks.language.layout import has_cache, layout_of
from graphrt.tasks.language.settings import recipe_of
from graphrt.tasks.language.tokens import Language
from graphrt.tasks.options import GENERATION_OPTIONS, Options
from graphrt.tasks.progress import counting
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import Source
from graphrt.tasks.task import Arrays, Job, Pipeline, Report, Task

if TYPE_CHECKING:
    from graphrt.tasks.prediction import Predictor


def recognises(source: Source, data: Path | None, _: Options) -> bool:
    """A decoder that is exported for embeddings has a cache too, but no logits."""
    program = source.model.program
    gives_logits = any("logits" in item.name and len(item.type.shape or "BTV") == 3 for item in program.outputs)
    return gives_logits and has_cache(program)


def read(_: Source, path: Path, __: Options) -> Iterable[Example]:
    return examples_in(path)


def job(source: Source, training: Examples, held_out: Examples, options: Options) -> Job:
    from graphrt.tasks.language.tuning import job_for

    return job_for(source, training, held_out, options)


def pipeline(model: Model, recipe: Recipe, _: Options) -> Pipeline:
    """It only gives the inputs for whole examples, which is what quantising measures on."""
    layout = layout_of(model.program)
    language = Language(recipe, layout)

    def prepare(item: Any) -> tuple[list[Arrays], None]:
        tokens, size = language.example(item)[0], min(language.context or 2 * PIECE, 2 * PIECE)
        batches = [layout.whole_inputs(tokens[None, start : start + size]) for start in range(0, len(tokens), size)]
        return [{name: value[0] for name, value in inputs.items()} for inputs in batches], None

    def finish(*_: Any) -> Any:
        raise GraphrtError("A language model's results come from decoding, step by step.")

    return Pipeline(prepare, finish, batch_size=1)


def predict(predictor: "Predictor", prompts: Iterable[Any]) -> Iterator[Any]:
    from graphrt.tasks.language.generation import speaker_for

    return speaker_for(predictor.model, predictor.recipe).results(prompts, predictor.options)


def report(predictor: "Predictor", examples: Examples) -> Report:
    """The decoder is not kept, since its packed weights would stay in memory while the model trains."""
    decoder, options = Decoder(predictor.model), predictor.options
    shown = counting(iter(examples), len(examples), options.progress)
    return perplexity_report(decoder, Language(predictor.recipe, decoder.layout), shown, options.max_length)


TASK = Task(
    keys=("text",),
    options=("tokenizer", "max_length", "text_column", *GENERATION_OPTIONS),
    recognises=recognises,
    recipe=recipe_of,
    read=read,
    job=job,
    pipeline=pipeline,
    report=report,
    predict=predict,
    items=prompts_in,
)
