"""Published PyTorch models, exported by either of the exporters in torch.onnx, and kept in the cache folder."""

import shutil
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from tools.bench.workloads import MODELS, torch_network


class Network(NamedTuple):
    module: torch.nn.Module
    examples: dict[str, torch.Tensor]
    dynamic: dict[str, dict[int, str]]  # Input -> axis -> name.
    outputs: list[str]


class FirstOutput(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module, **options: bool) -> None:
        super().__init__()
        self.inner, self.options = inner, options

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.inner(x, **self.options)[0]


class CachedDecoder(torch.nn.Module):
    """A language model whose key/value cache is one tensor: [layers, 2, batch, heads, time, width]."""

    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor, past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(self.inner.config.n_layer):
            cache.update(past[layer, 0], past[layer, 1], layer)
        logits = self.inner(tokens, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])


def resnet50() -> Network:
    dynamic = {"image": {0: "batch", 2: "height", 3: "width"}}
    return Network(FirstOutput(torch_network("resnet50")), {"image": torch.zeros(2, 3, 224, 224)}, dynamic, ["logits"])


def vit() -> Network:
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return Network(FirstOutput(model), {"image": torch.zeros(2, 3, 224, 224)}, {"image": {0: "batch"}}, ["logits"])


def whisper() -> Network:
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return Network(FirstOutput(encoder), {"audio": torch.zeros(2, 80, 3000)}, {"audio": {0: "batch"}}, ["hidden"])


def distilgpt2() -> Network:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    examples = {
        "tokens": torch.ones(3, 4, dtype=torch.int64),
        "mask": torch.ones(3, 9, dtype=torch.int64),
        "past": torch.zeros(6, 2, 3, 12, 5, 64),
    }
    dynamic = {"tokens": {0: "batch", 1: "new"}, "mask": {0: "batch", 1: "total"}, "past": {2: "batch", 4: "old"}}
    return Network(CachedDecoder(model), examples, dynamic, ["logits", "present"])


NETWORKS = {build.__name__: build for build in (resnet50, vit, whisper, distilgpt2)}


def export(name: str, dynamo: bool, folder: Path) -> None:
    """Write `folder`/model.onnx, and its external data if it has any. The folder appears only when it is complete."""
    network = NETWORKS[name]()
    unfinished = MODELS / f"{folder.name}.part"
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    if dynamo:
        shapes = {
            "dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in network.dynamic.values()]
        }
    else:
        shapes = {"dynamic_axes": network.dynamic}
    torch.onnx.export(
        network.module.eval(),
        tuple(network.examples.values()),
        unfinished / "model.onnx",
        input_names=list(network.examples),
        output_names=network.outputs,
        dynamo=dynamo,
        verbose=False,
        **shapes,
    )
    unfinished.rename(folder)
