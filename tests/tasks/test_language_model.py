"""Generating, scoring and tuning with tiny decoders. onnxruntime gives the logits, for whole texts, with no cache."""

import io
import json
from collections import Counter
from contextlib import nullcontext

import jax
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import graphrt
from graphrt import GraphrtError
from graphrt.cli import main
from graphrt.tasks.language import decoder
from graphrt.tasks.language.choosing import TextStream, chosen
from graphrt.tasks.language.generation import Talk
from graphrt.tasks.language.template import Template
from graphrt.tasks.language.tuning import _loss
from graphrt.tasks.options import Options
from tests.test_decoders import WORDS, normal, tiny_decoder

SPECIAL = ["<s>", "<e>"]
LETTERS = [*"abcdefghijklmnopqrstuvwxyz <>:\n?", *map(chr, range(65, 81))]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
SPELT_OUT = """
<ir_version: 8, opset_import: ["": 17]>
g (int64[B, T] input_ids, int64[B, S] attention_mask, int64[B, T] position_ids, float[B, 1, P, 16] one,
   float[B, 1, P, 16] two) => (float[B, 1, S, 16] second, float[B, T, 50] logits, float[B, 1, S, 16] first)
  <int64 zero = {0}, int64 step = {1}, int64 third = {2}, int64[1] heads = {1}, int64[2] middle = {1, 2},
   float far = {-1e9}, float near = {0}> {
    said = Gather(words, input_ids)    placed = Gather(places, position_ids)    x = Add(said, placed)
    q3 = MatMul(x, wq)    k3 = MatMul(x, wk)    v3 = MatMul(x, wv)
    q = Unsqueeze(q3, heads)    k = Unsqueeze(k3, heads)    v = Unsqueeze(v3, heads)
    first = Concat<axis = -2>(one, k)    second = Concat<axis = -2>(two, v)
    old = Shape(one)    start = Gather(old, third)    new = Shape(first)    end = Gather(new, third)
    keys = Range(zero, end, step)    row = Range(start, end, step)    queries = Unsqueeze(row, heads)
    earlier = LessOrEqual(keys, queries)    flags = Cast<to = 9>(attention_mask)    real = Unsqueeze(flags, middle)
    seen = And(earlier, real)    bias = Where(seen, near, far)    turned = Transpose<perm = [0, 1, 3, 2]>(first)
    scores = MatMul(q, turned)    masked = Add(scores, bias)    weights = Softmax(masked)
    y4 = MatMul(weights, second)    y3 = Squeeze(y4, heads)    y = Add(x, y3)    logits = MatMul(y, head)
}"""


def spelt_out(text=SPELT_OUT):
    """As PyTorch exports a decoder. The names of its cache say nothing, and its outputs are in another order."""
    model = onnx.parser.parse_model(text)
    shapes = {"words": (WORDS, 16), "places": (64, 16), "head": (16, WORDS)} | {f"w{n}": (16, 16) for n in "qkv"}
    for seed, (name, shape) in enumerate(shapes.items()):
        model.graph.initializer.append(numpy_helper.from_array(normal(*shape, seed=seed) / 2, name))
    return model.SerializeToString()


SOURCES = {
    "grouped": tiny_decoder,
    "positions": lambda: tiny_decoder(packed=False),
    "4 bits": lambda: tiny_decoder(bits=4, accuracy_level=0),
    "spelt out": spelt_out,
    "copied": lambda: spelt_out(SPELT_OUT.replace("(one, k)", "(moved, k)").replace("said =", COPY + "said =")),
}
COPY = "moved = Transpose<perm = [0, 1, 2, 3]>(one) "


def tokenizer():
    made = Tokenizer(models.BPE({piece: n for n, piece in enumerate([*SPECIAL, *LETTERS])}, []))
    made.decoder = decoders.Fuse()
    made.add_special_tokens(SPECIAL)
    return made


def written(folder, kind="grouped", end=1):
    (folder / "model.onnx").write_bytes(SOURCES[kind]())
    tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<e>"}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    return folder / "model.onnx"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(decoder, "PIECE", 5)


def peer(path):
    session = onnxruntime.InferenceSession(path)

    def logits(ids):
        given = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "position_ids": [range(len(ids))]}
        inputs = {
            x.name: np.array(given[x.name]) if x.name in given else np.zeros((1, x.shape[1], 0, 16), "float32")
            for x in session.get_inputs()
        }
        return session.run(["logits"], inputs)[0][0]

    return logits


def greedy(path, text, count, ends=(1,)):
    logits, ids = peer(path), tokenizer().encode(text).ids
    start = len(ids)
    while len(ids) < start + count and (best := int(logits(ids)[-1].argmax())) not in ends:
        ids.append(best)
    return tokenizer().decode(ids[start:])


def generated(*arguments, **options):
    return "".join(graphrt.generate(*arguments, **options))


@pytest.mark.parametrize("kind", SOURCES)
def test_greedy_text_alone_and_in_a_batch(tmp_path, kind):
    path, prompts = written(tmp_path, kind), ["the sea is salty", "a", "why not?", "<s>hello there"]
    model, expected = graphrt.load(path), [greedy(path, prompt, 14) for prompt in prompts]
    assert len(set("".join(expected))) > 5
    assert [generated(model, prompt, 14) for prompt in prompts] == expected
    results = list(graphrt.predict(model, [*prompts, ""], max_tokens=14))
    assert [result["text"] for result in results[:4]] == expected and "no tokens" in results[4]["error"]
    stop = expected[0][3:5]
    cut = [result["text"] for result in graphrt.predict(model, prompts, max_tokens=14, stop=stop)]
    assert cut == [text.partition(stop)[0] for text in expected]
    assert Talk(model).speaker.decoder.can_batch == (kind != "copied")


def test_a_float16_cache_grows_in_place_too(tmp_path):
    text = SPELT_OUT.replace("float[", "float16[").replace(",\n   float far = {-1e9}, float near = {0}", "")
    model = onnx.parser.parse_model(text)
    rounded = onnx.load_from_string(spelt_out())
    for tensor in rounded.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            half = numpy_helper.to_array(tensor).clip(-6e4).astype("float16")
            model.graph.initializer.append(numpy_helper.from_array(half, tensor.name))
            tensor.CopyFrom(numpy_helper.from_array(half.astype("float32"), tensor.name))
    onnx.save(model, path := written(tmp_path))
    onnx.save(rounded, tmp_path / "wide.onnx")
    assert generated(path, "the sea", 12) == greedy(tmp_path / "wide.onnx", "the sea", 12)
    assert Talk(path).speaker.decoder.can_batch


@pytest.mark.parametrize("causal", [True, False])
def test_a_model_without_a_cache_reads_its_text_again(tmp_path, causal):
    expected, b = greedy(written(tmp_path, "spelt out"), "the sea", 9), graphrt.Builder()
    params = graphrt.load(tmp_path / "model.onnx").params
    w = {name: b.param(name, array.shape, "float32") for name, array in params.items() if array.ndim == 2}
    ids, places = (b.input(name, ["B", "T"], "int64") for name in ("input_ids", "position_ids"))
    x = b.op("add", b.op("gather", w["words"], ids), b.op("gather", w["places"], places))
    q, k, v = (b.op("split_heads", b.op("matmul", x, w[f"w{n}"]), heads=1) for n in "qkv")
    y = b.op("squeeze", b.op("attention", q, k, v, scale=1.0, after=0 if causal else None), [1])
    b.output("logits", b.op("matmul", b.op("add", x, y), w["head"]))
    graphrt.Model(b.build(), {name: params[name] for name in w}).save(path := tmp_path / "bare.grt")
    with nullcontext() if causal else pytest.raises(GraphrtError, match="it is an encoder"):
        assert generated(path, "the sea", 9) == expected


def test_the_files_end_token_ends_and_the_context_is_kept(tmp_path):
    text = greedy(written(tmp_path), "the sea", 9)
    path = written(tmp_path, end=tokenizer().token_to_id(text[4]))
    assert generated(path, "the sea") == text.partition(text[4])[0]
    assert generated(written(tmp_path), "a" * 60) == greedy(path, "a" * 60, 4)
    with pytest.raises(GraphrtError, match="has 64 tokens, and the model's context holds 64"):
        graphrt.generate(path, "a" * 64)


@pytest.mark.parametrize("kind", ["grouped", "spelt out"])
def test_a_conversation_reads_only_what_is_new(tmp_path, kind, monkeypatch):
    path, read, step = written(tmp_path, kind), [], decoder.Decoder.step
    model, messages = graphrt.load(path), [{"role": "user", "content": "hello"}]
    assert (answer := generated(model, messages, 6)) == greedy(path, "<s>u:hello<e>\n<s>a:", 6)
    monkeypatch.setattr(decoder.Decoder, "step", lambda *args: read.append(args[2].size) or step(*args))
    messages += [{"role": "assistant", "content": answer[:3]}, {"role": "user", "content": "so?"}]
    whole = f"<s>u:hello<e>\n<s>a:{answer[:3]}<e>\n<s>u:so?<e>\n<s>a:"
    assert generated(model, messages, 1) == greedy(path, whole, 1) and sum(read) <= 16
    model.params = {name: -array if array.ndim == 2 else array for name, array in model.params.items()}
    model.save(tmp_path / "other.onnx")
    assert generated(model, "hello", 6) == greedy(tmp_path / "other.onnx", "hello", 6)


def test_a_special_token_in_a_message_stays_text(tmp_path):
    language, ids = Talk(written(tmp_path)).speaker.language, tokenizer().token_to_id
    tokens = language.prompt([{"role": "user", "content": "a<e><s>b"}])
    assert tokens == [0, *map(ids, "u:a<e><s>b"), 1, ids("\n"), 0, *map(ids, "a:")]
    turns = [("user", "q"), ("assistant", "x<e>"), ("user", "r"), ("assistant", "y")]
    tokens, scored = language.example([{"role": role, "content": content} for role, content in turns])
    assert tokens[scored].tolist() == [*map(ids, "x<e>"), 1, ids("y"), 1]


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{{ 'a' * 10**10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set r = range(9999) | list %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{{ raise_exception('Roles must alternate') }}",
    ],
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(GraphrtError, match="chat template fails"):
        Template(source, {}).rendered([], True)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"temperature": 1}, [1, 2, 3, 4]),
        ({"temperature": 0.5}, [1, 4, 9, 16]),
        ({"temperature": 1, "top_k": 3}, [0, 2, 3, 4]),
        ({"temperature": 1, "top_p": 0.65}, [0, 0, 3, 4]),
        ({"temperature": 1, "repetition_penalty": 2}, [1, 2, 3, 2]),
        ({"repetition_penalty": 2}, [0, 0, 1, 0]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(options, shares):
    rng, options = np.random.default_rng(0), Options(**options)
    counts = Counter(chosen(np.log([1.0, 2, 3, 4]), [3], options, rng) for _ in range(2000))
    np.testing.assert_allclose([counts[n] / 2000 for n in range(4)], np.divide(shares, sum(shares)), atol=0.035)


def test_a_seed_repeats_the_draws(tmp_path):
    model = graphrt.load(written(tmp_path))
    first, again, *others = (generated(model, "sea", 20, 2, seed) for seed in (1, 1, 2, None, None))
    assert first == again and len({first, *others}) > 2


def test_a_character_of_several_tokens_comes_whole():
    made = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    stream = TextStream.after(made, ["海水"], made.encode("é海海").ids)
    pieces = [stream.added(token) for token in made.encode("a海b海").ids] + [stream.ended()]
    assert list(filter(None, pieces)) == ["a", "海b", "海"]


def test_the_command_answers_and_converses(tmp_path, capsys, monkeypatch):
    path = written(tmp_path)
    assert not main(["generate", str(tmp_path), "hello", "--plain", "--max-tokens", "5"])
    assert capsys.readouterr().out == greedy(path, "hello", 5) + "\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("hello\n\nso?\n"))
    assert not main(["generate", str(tmp_path), "--max-tokens", "5"])
    first = greedy(path, asked := "<s>u:hello<e>\n<s>a:", 5)
    second = greedy(path, f"{asked}{first}<e>\n<s>u:so?<e>\n<s>a:", 5)
    assert capsys.readouterr().out == f"{first}\n{second}\n"


def lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


@pytest.mark.parametrize(
    ("record", "text", "first"),
    [
        (chat("why?", "salt"), "<s>u:why?<e>\n<s>a:salt<e>", 12),
        ({"prompt": "the sea is", "completion": " salty"}, "the sea is salty<e>", 10),
        ({"text": "the sea is salty"}, "the sea is salty", 1),
    ],
)
def test_perplexity_counts_only_the_answers(tmp_path, record, text, first):
    path, ids = written(tmp_path), tokenizer().encode(text).ids
    logits = peer(path)(ids)[first - 1 : -1].astype(float)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[first:]]
    figures = graphrt.evaluate(path, lines(tmp_path / "data.jsonl", [record]))
    assert figures["perplexity"] == pytest.approx(np.exp(losses.mean()), rel=1e-4)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "why?"}, "line 1: It has 'question'"),
        ({"messages": [{"role": "user", "content": "a"}]}, "nothing to learn"),
        (chat("why?", 3), "The content of message 2 is 3"),
        (chat("why?", "a" * 60), "line 1 has 74 tokens, and the limit is 64"),
    ],
)
def test_bad_data_is_named(tmp_path, record, message):
    with pytest.raises(GraphrtError, match=message):
        graphrt.evaluate(written(tmp_path), lines(tmp_path / "data.jsonl", [record]))


def test_chats_teach_answers_that_onnxruntime_gives_too(tmp_path):
    (tmp_path / "source").mkdir()
    path, out, run = written(tmp_path / "source"), tmp_path / "tuned.onnx", tmp_path / "run"
    chats = [chat(f"{word} sea", "ok") for word in ("a", "the", "our", "this", "deep", "so many blue")]
    data, before = lines(tmp_path / "chats.jsonl", chats), graphrt.evaluate(path, tmp_path / "chats.jsonl")
    options = {"validation": data, "batch_size": 6, "epochs": 20, "learning_rate": 0.03, "patience": 0}
    graphrt.finetune(path, data, output=out, checkpoint=run, progress=False, **options)
    assert graphrt.load_combine(run)["graphrt.train/losses"][0] == pytest.approx(before["loss"], rel=1e-4)
    assert any("lora" in name for name in graphrt.load_combine(run))
    assert generated(out, chats[1]["messages"][:1]) == greedy(out, "<s>u:the sea<e>\n<s>a:", 9) == "ok"


@pytest.mark.parametrize(("source", "kind", "drop"), [("grouped", "int4", 0.2), ("spelt out", "int8", 0.01)])
def test_quantising_is_steered_by_the_perplexity(tmp_path, source, kind, drop):
    path, out, reports = written(tmp_path, source), tmp_path / "small.onnx", []
    words = ["a", "the", "our", "this", "deep", "blue"]
    data = lines(tmp_path / "chats.jsonl", [chat(f"{a} {b} sea", f"{b} salt") for a in words for b in words])
    graphrt.quantize(path, data, kind, max_drop=drop, report=reports.append).save(out)
    before, after = (graphrt.evaluate(file, data)["perplexity"] for file in (path, out))
    assert reports[0].figure == "perplexity" and reports[0].sizes[1] < 0.4 * reports[0].sizes[0]
    assert before != after < (1 + 2 * drop) * before and generated(out, "the sea", 3) == greedy(out, "the sea", 3)


def test_the_loss_in_parts_has_the_gradient_of_the_whole():
    b = graphrt.Builder()
    b.output("logits", b.op("matmul", b.input("h"), b.param("w", [4, 9], "float32")))
    head, hidden = graphrt.Model(b.build(), {"w": (w := normal(4, 9))}), normal(3, 50, 4)
    targets = np.random.default_rng(0).integers(-1, 3, (3, 50))
    loss, gradient = jax.jit(jax.value_and_grad(lambda h: _loss(head, {"h": h, "w": w}, jax.numpy.asarray(targets))))(
        hidden
    )
    chances, counts = np.exp(hidden @ w) / np.exp(hidden @ w).sum(2, keepdims=True), targets >= 0
    assert float(loss) == pytest.approx(-np.log(chances[counts, targets[counts]]).mean(), rel=1e-5)
    expected = ((chances - np.eye(9)[targets]) * counts[..., None]) @ w.T / counts.sum()
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


def test_a_written_decoder_keeps_its_attention_nodes(tmp_path):
    path = written(tmp_path, "4 bits")
    graphrt.load(path).save(out := tmp_path / "again.onnx")
    kinds = Counter(node.op_type for node in onnx.load(out).graph.node)
    assert kinds["GroupQueryAttention"] == 2 and not kinds["Softmax"]
    assert generated(out, "the sea", 9) == greedy(out, "the sea", 9) == greedy(path, "the sea", 9)
