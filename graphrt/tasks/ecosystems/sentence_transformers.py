"""The files of sentence-transformers: its list of modules, their settings, and the default prompt."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphrt.tasks.ecosystems.files import Parts, Unsupported, beside, read_config, text_of, understanding

_POOLINGS = {"cls": "cls", "cls_token": "cls", "mean": "mean", "mean_tokens": "mean", "max": "max", "max_tokens": "max"}
_POOLINGS |= {"lasttoken": "last"}


def read(model: Path | None, _: Mapping[str, str]) -> Parts:
    if path := beside(model, "sentence_bert_config.json"):
        config = read_config(path)
        with understanding(path):
            yield path, text_of(max_length=config.get("max_seq_length"), lower_case=config.get("do_lower_case"))
    config = read_config(path := beside(model, "config_sentence_transformers.json"))
    if path and (prompt := config.get("default_prompt_name")):
        with understanding(path):
            yield path, text_of(prefix=config["prompts"][prompt])
    modules = read_config(listing := beside(model, "modules.json"), list)
    with understanding(listing or ""):
        folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        name = Path(folders.get("Pooling", "1_Pooling")).name
    if path := beside(model, f"{name}/config.json"):
        pooling = read_config(path)
        with understanding(path):
            yield path, {"task": "embeddings"} | text_of(pooling=_pooling(pooling, prompted=bool(config and prompt)))
    if listing:
        yield listing, text_of(unit_length="Normalize" in folders)
        with understanding(listing):
            for kind in sorted(folders.keys() - {"Transformer", "Pooling", "Normalize"}):
                raise Unsupported("type", kind)


def _pooling(config: dict[str, Any], prompted: bool) -> str:
    if prompted and not config.get("include_prompt", True):
        raise Unsupported("include_prompt", False)
    named = config.get("pooling_mode") or []
    modes = [
        name.removeprefix("pooling_mode_") for name, on in config.items() if name.startswith("pooling_mode_") and on
    ]
    modes = ([named] if isinstance(named, str) else named) or modes or ["mean"]
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise Unsupported("pooling_mode", " and ".join(modes))
    return _POOLINGS[modes[0]]
