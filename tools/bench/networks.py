"""The benchmark's networks in PyTorch, in inference mode, and their export. Only this module imports torch for them."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

_PRETRAINED = {
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50"),
    "dinov2": ("AutoModel", "facebook/dinov2-small"),
    "wav2vec2": ("AutoModelForCTC", "facebook/wav2vec2-base-960h"),
    "whisper": ("AutoModel", "openai/whisper-tiny"),
}
# Each block as (kernel, wide channels, channels, stride, the gate's channels, activation).
_RELU, _HARD = nn.ReLU, nn.Hardswish
_MOBILENET_V3_LARGE = [
    *[(3, 16, 16, 1, 0, _RELU), (3, 64, 24, 2, 0, _RELU), (3, 72, 24, 1, 0, _RELU), (5, 72, 40, 2, 24, _RELU)],
    *[(5, 120, 40, 1, 32, _RELU)] * 2,
    *[(3, 240, 80, 2, 0, _HARD), (3, 200, 80, 1, 0, _HARD), (3, 184, 80, 1, 0, _HARD), (3, 184, 80, 1, 0, _HARD)],
    *[(3, 480, 112, 1, 120, _HARD), (3, 672, 112, 1, 168, _HARD), (5, 672, 160, 2, 168, _HARD)],
    *[(5, 960, 160, 1, 240, _HARD)] * 2,
]
# Each stage as (kernel, channels, stride, blocks).
_EFFICIENTNET_B0 = [(3, 24, 2, 2), (5, 40, 2, 2), (3, 80, 2, 3), (5, 112, 1, 3), (5, 192, 2, 4), (3, 320, 1, 1)]


def network(name: str) -> nn.Module:
    """Those that are not pretrained have seeded random weights."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if name in _PRETRAINED:
        kind, repository = _PRETRAINED[name]
        loaded = getattr(transformers, kind).from_pretrained(repository).eval()
        return loaded.encoder if name == "whisper" else loaded
    torch.manual_seed(0)
    return _settled({"mobilenetv3": _mobilenet_v3, "efficientnet": _efficientnet}.get(name, _configured)(name))


def export(name: str, shape: tuple[int, ...], fold: bool, path: Path) -> None:
    """Only the batch is dynamic. Without `fold` it keeps its batch norms, and so all of PyTorch's parameters."""
    torch.onnx.export(
        network(name),
        (torch.zeros(shape),),
        path,
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        do_constant_folding=fold,
        dynamo=False,
    )


def _configured(name: str) -> nn.Module:
    config = {
        "resnet18": transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]),
        "mobilenetv2": transformers.MobileNetV2Config(tf_padding=False),
        "convnext": transformers.ConvNextConfig(
            depths=[2, 2, 6, 2], hidden_sizes=[48, 96, 192, 384], layer_scale_init_value=0.5
        ),
    }[name]
    config.num_labels = 1000
    return transformers.AutoModelForImageClassification.from_config(config)


def _settled(network: nn.Module) -> nn.Module:
    """Real statistics keep the activations away from denormal numbers, which would slow PyTorch down."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
        if isinstance(module, nn.BatchNorm2d | nn.LayerNorm):
            nn.init.uniform_(module.weight, 0.5, 1.5)  # The exporter would merge equal parameters.
            nn.init.normal_(module.bias, std=0.1)
    for parameter in network.parameters():
        if parameter.min() == parameter.max():
            parameter.data += 0.01 * torch.randn_like(parameter)
    with torch.no_grad():
        network.train()(torch.rand(4, 3, 224, 224) * 2 - 1)
    return network.eval()


def _conv(inputs: int, outputs: int, act: Any, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), act())


class _InvertedResidual(nn.Module):
    """`gating` is the two activations of its squeeze and excitation."""

    def __init__(self, inputs: int, block: tuple[Any, ...], gating: tuple[Any, Any]) -> None:
        super().__init__()
        kernel, wide, outputs, stride, squeezed, act = block
        self.widen = _conv(inputs, wide, act) if wide != inputs else nn.Identity()
        self.mix, self.narrow = _conv(wide, wide, act, kernel, stride, wide), _conv(wide, outputs, nn.Identity)
        self.gate, self.adds = None, stride == 1 and inputs == outputs
        if squeezed:
            down, up = nn.Conv2d(wide, squeezed, 1), nn.Conv2d(squeezed, wide, 1)
            self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), down, gating[0](), up, gating[1]())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.mix(self.widen(x))
        y = self.narrow(y if self.gate is None else y * self.gate(y))
        return y + x if self.adds else y


def _classifier(stem: int, blocks: list[tuple[Any, ...]], gating: tuple[Any, Any], last: int) -> list[nn.Module]:
    act, widths = blocks[-1][-1], [stem, *(block[2] for block in blocks)]
    body = [_InvertedResidual(inputs, block, gating) for inputs, block in zip(widths, blocks, strict=False)]
    return [_conv(3, stem, act, 3, 2), *body, _conv(widths[-1], last, act), nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def _mobilenet_v3(_: str) -> nn.Module:
    features = _classifier(16, _MOBILENET_V3_LARGE, (nn.ReLU, nn.Hardsigmoid), 960)
    return nn.Sequential(*features, nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000))


def _efficientnet(_: str) -> nn.Module:
    blocks = [(3, 32, 16, 1, 8, nn.SiLU)]
    for kernel, outputs, stride, count in _EFFICIENTNET_B0:
        for index in range(count):
            inputs = blocks[-1][2]
            blocks.append((kernel, 6 * inputs, outputs, 1 if index else stride, inputs // 4, nn.SiLU))
    return nn.Sequential(*_classifier(32, blocks, (nn.SiLU, nn.Sigmoid), 1280), nn.Linear(1280, 1000))
