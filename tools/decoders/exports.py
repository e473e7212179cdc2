"""Decoders exported from PyTorch with their caches, under the names that Optimum gives their inputs and outputs."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

_PARTS = ("key", "value")
_TOKENS = {"input_ids": "sequence_length", "attention_mask": "total_sequence_length", "position_ids": "sequence_length"}


def _cache(tensors: tuple[torch.Tensor, ...]) -> transformers.DynamicCache:
    cache = transformers.DynamicCache()
    for layer in range(len(tensors) // 2):
        cache.update(*tensors[2 * layer : 2 * layer + 2], layer)
    return cache


def _tensors(cache: transformers.DynamicCache) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


class _Text(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tokens: Any, mask: Any, positions: Any, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = _cache(past)
        result = self.inner(tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True)
        return result.logits, *_tensors(cache)


class _Speech(torch.nn.Module):
    """The second half of `past` has the keys and values of the sound, which stay as they are."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.decoder, self.head = inner.model.decoder, inner.proj_out

    def forward(self, tokens: Any, mask: Any, positions: Any, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        own, heard, sound = _cache(past[: len(past) // 2]), past[len(past) // 2 :], transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(heard[::2], heard[1::2], strict=True)):
            sound.update(keys, values, layer)
            sound.layers[layer].keys, sound.layers[layer].values = keys, values  # `update` has copied them.
        cache = transformers.EncoderDecoderCache(own, sound)
        hidden = self.decoder(tokens, mask, past[-1], past_key_values=cache, position_ids=positions, use_cache=True)
        return self.head(hidden.last_hidden_state), *_tensors(own)


def _export(module: Any, path: Path, caches: list[str], shape: tuple[int, int], fixed: dict[str, Any]) -> None:
    """`shape` is the number of a cache's heads, and their width. The inputs in `fixed` keep their length."""
    tokens = torch.ones(2, 4, dtype=torch.int64), torch.ones(2, 9, dtype=torch.int64), torch.arange(5, 9).repeat(2, 1)
    past, present = ([f"{prefix}.{name}" for name in caches] for prefix in ("past_key_values", "present"))
    axes = {name: {0: "batch_size", 1: length} for name, length in (_TOKENS | {"logits": "sequence_length"}).items()}
    axes |= {name: {0: "batch_size", 2: "past_sequence_length"} for name in past}
    axes |= {name: {0: "batch_size", 2: "total_sequence_length"} for name in present}
    examples = *tokens, *(torch.zeros(2, shape[0], 5, shape[1]) for _ in past)
    torch.onnx.export(
        module.eval(),
        (*examples, *(tensor.repeat(2, 1, 1, 1) for tensor in fixed.values())),
        path,
        input_names=[*_TOKENS, *past, *fixed],
        output_names=["logits", *present],
        dynamic_axes=axes | {name: {0: "batch_size"} for name in fixed},
        dynamo=False,
    )


def text_decoder(source: Path, folder: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config = model.config
    caches = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in _PARTS]
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    _export(_Text(model), folder / "model.onnx", caches, (heads, config.hidden_size // config.num_attention_heads), {})


def speech_decoder(source: Path, folder: Path) -> None:
    """Whisper's decoder. `inputs.npz` gets the keys and values for half a minute of noise."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(source, dtype=torch.float32).eval()
    layers, heads = range(model.config.decoder_layers), model.config.decoder_attention_heads
    noise = torch.rand(1, model.config.num_mel_bins, 3000, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        heard = model(noise, decoder_input_ids=torch.zeros(1, 1, dtype=torch.int64), use_cache=True).past_key_values
    names = [f"past_key_values.{layer}.encoder.{part}" for layer in layers for part in _PARTS]
    fixed = dict(zip(names, _tensors(heard.cross_attention_cache), strict=True))
    np.savez(folder / "inputs.npz", **{name: tensor.numpy() for name, tensor in fixed.items()})
    caches = [f"{layer}.decoder.{part}" for layer in layers for part in _PARTS]
    _export(_Speech(model), folder / "model.onnx", caches, (heads, model.config.d_model // heads), fixed)
