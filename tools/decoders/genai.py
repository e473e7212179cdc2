"""A Llama-like decoder as an ONNX graph, with the nodes and names that onnxruntime-genai's model builder writes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BLOCK = 32
_MICROSOFT = "com.microsoft"


def in_blocks(w: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Codes and scales for the rows of `w`, symmetric about the middle code: a block's extreme gets the lowest."""
    blocks, middle = w.reshape(len(w), -1, BLOCK), 2 ** (bits - 1)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / np.float32(-middle)
    codes = np.clip(np.rint(blocks / np.where(scales == 0, 1, scales)) + middle, 0, 2 * middle - 1).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4 if bits == 4 else codes, scales.reshape(-1)


class _Graph:
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, np.ndarray], bits: int, level: int) -> None:
        self.config, self.weights, self.bits, self.level = config, weights, bits, level
        self.nodes: list[onnx.NodeProto] = []
        self.stored: list[TensorProto] = []

    def store(self, name: str, array: Any) -> str:
        self.stored.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def node(self, kind: str, *inputs: str, outputs: list[str] | None = None, **attrs: Any) -> str:
        name = f"/model/{len(self.nodes)}/{kind}"
        self.nodes.append(helper.make_node(kind, inputs, outputs or [f"{name}/output_0"], name, **attrs))
        return self.nodes[-1].output[0]

    def product(self, x: str, *layers: str, outputs: list[str] | None = None) -> str:
        """Several layers become one product."""
        w, name = np.concatenate([self.weights[f"{layer}.weight"] for layer in layers]), f"{layers[0]}.MatMul.weight"
        if self.bits == 32:
            return self.node("MatMul", x, self.store(name, w.T), outputs=outputs)
        codes, scales = in_blocks(w, self.bits)
        operands = x, self.store(f"{name}_Q{self.bits}", codes), self.store(f"{name}_scales", scales)
        attrs = {"K": w.shape[1], "N": len(w), "bits": self.bits, "block_size": BLOCK, "accuracy_level": self.level}
        return self.node("MatMulNBits", *operands, outputs=outputs, domain=_MICROSOFT, **attrs)

    def norm(self, layer: str, x: str, skip: str | None) -> tuple[str, str]:
        """The norm of `x` + `skip`, and that sum."""
        gamma, epsilon = self.store(f"{layer}.weight", self.weights[f"{layer}.weight"]), self.config["rms_norm_eps"]
        if skip is None:
            return self.node("SimplifiedLayerNormalization", x, gamma, epsilon=epsilon, axis=-1, stash_type=1), x
        outputs = [f"/{layer}/output_0", "", "", f"/{layer}/output_3"]
        kind = "SkipSimplifiedLayerNormalization"
        return self.node(kind, x, skip, gamma, outputs=outputs, domain=_MICROSOFT, epsilon=epsilon), outputs[3]

    def attention(self, index: int, x: str, lengths: tuple[str, str], packed: bool) -> str:
        """With `packed`, one product gives queries, keys and values, and the attention node rotates them."""
        at, config, tables = f"model.layers.{index}.self_attn", self.config, ("cos_cache", "sin_cache")
        layers = [f"{at}.{part}_proj" for part in "qkv"]
        if packed:
            q, k, v = self.product(x, *layers), "", ""
        else:
            q, k, v = (self.product(x, layer) for layer in layers)
            q, k = (self.node("RotaryEmbedding", y, "position_ids", *tables, domain=_MICROSOFT) for y in (q, k))
        y = self.node(
            "GroupQueryAttention",
            *(q, k, v, f"past_key_values.{index}.key", f"past_key_values.{index}.value", *lengths, *tables * packed),
            outputs=[f"/{at}/output_0", f"present.{index}.key", f"present.{index}.value"],
            domain=_MICROSOFT,
            num_heads=config["num_attention_heads"],
            kv_num_heads=config["num_key_value_heads"],
            do_rotary=int(packed),
        )
        return self.product(y, f"{at}.o_proj")

    def mlp(self, at: str, x: str) -> str:
        gate, up = self.product(x, f"{at}.gate_proj"), self.product(x, f"{at}.up_proj")
        gated = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.product(gated, f"{at}.down_proj")

    def lengths(self) -> tuple[str, str]:
        """Each sample's last position, and the mask's length."""
        one = self.store("one", np.array([1]))
        last = self.node("Sub", self.node("ReduceSum", "attention_mask", one), one)
        total = self.node("Gather", self.node("Shape", "attention_mask"), self.store("second", np.int64(1)))
        return self.node("Cast", last, to=TensorProto.INT32), self.node("Cast", total, to=TensorProto.INT32)


def build(
    config: Mapping[str, Any],
    weights: Mapping[str, np.ndarray],
    bits: int = 32,
    accuracy_level: int = 4,
    packed: bool = True,
) -> onnx.ModelProto:
    """`config` and float32 `weights` are as transformers saves them. The embedding table stays float32."""
    table, layers = weights["model.embed_tokens.weight"], config["num_hidden_layers"]
    g = _Graph(config, {"lm_head.weight": table, **weights}, bits, accuracy_level)
    width = config["hidden_size"] // config["num_attention_heads"]
    rates = config["rope_theta"] ** -(np.arange(0, width, 2) / width)
    angles = np.outer(np.arange(config["max_position_embeddings"]), rates)
    g.store("cos_cache", np.cos(angles).astype(np.float32))
    g.store("sin_cache", np.sin(angles).astype(np.float32))

    lengths, total, change = g.lengths(), g.node("Gather", g.store("embed_tokens.weight", table), "input_ids"), None
    for index in range(layers):
        x, total = g.norm(f"model.layers.{index}.input_layernorm", total, change)
        change = g.attention(index, x, lengths, packed)
        x, total = g.norm(f"model.layers.{index}.post_attention_layernorm", total, change)
        change = g.mlp(f"model.layers.{index}.mlp", x)
    g.product(g.norm("model.norm", total, change)[0], "lm_head", outputs=["logits"])

    def caches(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        shape = ["batch_size", config["num_key_value_heads"], length, width]
        names = [f"{prefix}.{index}.{part}" for index in range(layers) for part in ("key", "value")]
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names]

    tokens = {"input_ids": "sequence_length", "attention_mask": "total_sequence_length"}
    tokens |= {} if packed else {"position_ids": "sequence_length"}
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, ["batch_size", n]) for name, n in tokens.items()]
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch_size", "sequence_length", len(table)])
    inputs += caches("past_key_values", "past_sequence_length")
    graph = helper.make_graph(g.nodes, "main", inputs, [logits, *caches("present", "total_sequence_length")], g.stored)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
