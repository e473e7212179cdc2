"""Rows for trees, categories, strings and pictures."""

import io
import re

import numpy as np
import PIL.Image
from sklearn.utils import murmurhash3_32

from tests.forests import edgy, random_forest, walk
from tests.kernels.sweep.rows import between, integers, normal, ort, rng, row

WORDS = np.array(["", "a", "to be", "Or  NOT", "née", "to-be, or"], object)


def each(function, *arrays, dtype=object):
    return np.frompyfunc(function, len(arrays), 1)(*arrays).astype(dtype)


def predictors(n):
    x = edgy(rng, n, 4)
    for aggregate, targets, width in (("sum", 3, 3), ("mean", 1, 1), ("min", 9, 1), ("max", 5, 2)):
        forest = random_forest(rng, 11, 4, targets, width)
        yield row("tree_ensemble", x, **forest, aggregate=aggregate, want=walk(x, forest, aggregate))
    yield row("as_float", integers(-9, 9, n), want=np.float32)
    yield row("find", x, keys=np.float32([1, np.nan, 0]), want=np.select([x == 1, x != x, x == 0], [0, 1, 2], 3))
    far = normal(n, 5) + 1000, normal(3, 5) + 1000
    yield row("squared_distances", *far, want=lambda a, b: ((a[:, None] - b) ** 2).sum(-1))
    even = np.full((n, 6), 0.5, np.float32)
    yield row("couple_pairs", even, classes=4, want=np.full((n, 4), 0.25))
    scores, labels = between(0, 1, n, 2), np.array([7, 3])
    yield row("zip_map", scores, labels=labels, want=[{7: float(a), 3: float(b)} for a, b in scores])
    values = normal(n)
    yield row("look_up", np.arange(n), values, wanted=np.array([2, -1]), want=np.float32([values[2], 0]))


def text(n):
    picks = integers(0, len(WORDS), n)
    x, y = WORDS[picks], WORDS[::-1][picks]
    yield row("find", x, keys=WORDS[:4], want=np.minimum(picks, 4))
    pairs = {"names": WORDS[:4], "numbers": np.arange(4), "default_name": "?", "default_number": -1}
    yield row("swap_labels", x, **pairs, want=np.where(picks < 4, picks, -1))
    yield row("swap_labels", picks, **pairs, want=np.where(picks < 4, x, "?"))
    yield row("string_concat", x, y, want=x + y)
    yield row("string_split", x, want=ort("StringSplit", x, outputs=2))
    yield row("full_match", x, pattern="to.be", want=each(lambda s: bool(re.fullmatch("to.be", s)), x, dtype=bool))
    yield row("normalize_strings", x, case="upper", stop_words=("A",), want=each(str.upper, x[x != "a"]))
    yield row("tokenize", x, separators=(" ",), want=ort("StringSplit", x, outputs=2)[0])
    terms = {"words": WORDS[[1, 2, 3]], "lengths": np.array([1, 2]), "columns": np.array([2, 0]), "width": 3}
    yield row(
        "count_terms", x, **terms, want=np.float32([sum((picks[:-1] == 2) & (picks[1:] == 3)), 0, sum(picks == 1)])
    )
    yield row("murmur_hash", x, seed=5, dtype="int32", want=each(lambda s: murmurhash3_32(s, 5), x, dtype=np.int32))
    yield row("cast", picks, dtype="string", want=each(str, picks))
    yield row("gather", x, -1, want=x[-1, ...])
    yield row("where", picks < 3, x, y, want=np.where)
    pixels, file = integers(0, 256, n, 5, 3, dtype=np.uint8), io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "PNG")
    yield row("decode_image", np.frombuffer(file.getvalue(), np.uint8), channels="bgr", want=pixels[..., ::-1])
