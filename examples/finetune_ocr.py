"""Teach a PP-OCR recogniser three symbols from engineering drawings, which its dictionary lacks.

    python examples/finetune_ocr.py build/examples/ocr

The model is the one that comes with RapidOCR. The pictures are drawn here.
"""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import rapidocr
from finetuning import conclude, enter_folder, run
from PIL import Image, ImageDraw, ImageFilter, ImageFont

# The strokes of each symbol, in a cell that is 8 wide and 8 high: x, y, x, y.
SYMBOLS = {
    "\N{COUNTERBORE}": ["0308", "0888", "8388"],
    "\N{CONICAL TAPER}": ["1117", "1174", "1774", "0484"],
    "\N{SLOPE}": ["0308", "0888", "0388"],
}
PLAIN = "0123456789MRX"


def some_text(rng):
    characters = [*rng.choice([*PLAIN], rng.integers(3, 7)), *rng.choice([*SYMBOLS], rng.integers(1, 3))]
    return "".join(rng.permutation(characters))


def drawn(text, rng):
    size, ink = int(rng.integers(28, 36)), tuple(rng.integers(0, 70, 3))
    font, picture = ImageFont.load_default(size), Image.new("RGB", (400, 48), tuple(rng.integers(180, 256, 3)))
    draw, left, unit = ImageDraw.Draw(picture), rng.uniform(4, 10), size / 10
    for character in text:
        for stroke in SYMBOLS.get(character, ()):
            points = np.array([*stroke], float).reshape(2, 2) * unit + (left + unit / 2, 24 - 4 * unit)
            draw.line(points.reshape(-1).tolist(), ink, width=3)
        if character not in SYMBOLS:
            draw.text((left, 24), character, ink, font, anchor="lm")
        left += 2 + (9 * unit if character in SYMBOLS else font.getlength(character))
    return picture.crop((0, 0, int(left) + 6, 48)).filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.8)))


def lines_read(model, texts, pictures):
    """How many of them RapidOCR reads without a mistake. It finds the characters in the model's metadata."""
    reader = rapidocr.RapidOCR(params={"Rec.model_path": model, "Global.log_level": "error"})
    results = [reader(picture, use_det=False, use_cls=False) for picture in pictures]
    return sum(result.txts == (text,) for result, text in zip(results, texts, strict=True))


def main():
    enter_folder(__doc__)
    shutil.copyfile(Path(rapidocr.__file__).parent / "models/PP-OCRv6_rec_small.onnx", "rec.onnx")
    known = onnxruntime.InferenceSession("rec.onnx").get_modelmeta().custom_metadata_map["character"]
    assert SYMBOLS.keys().isdisjoint(known)
    rng = np.random.default_rng(0)
    texts = [some_text(rng) for _ in range(200)]
    Path("lines").mkdir(exist_ok=True)
    for number, text in enumerate(texts):
        drawn(text, rng).save(f"lines/{number}.png")
    Path("labels.txt").write_text("".join(f"lines/{n}.png\t{text}\n" for n, text in enumerate(texts)), "utf-8")
    Path("dict.txt").write_text("\n".join([*PLAIN, *SYMBOLS]), "utf-8")

    run(
        "graphrt finetune rec.onnx --data labels.txt --dictionary dict.txt --size 48,320 --mean 0.5 --std 0.5 "
        "-o mine.onnx --epochs 3 --batch-size 8"
    )

    texts = [some_text(rng) for _ in range(50)]
    pictures = [drawn(text, rng) for text in texts]
    before, after = (lines_read(model, texts, pictures) for model in ("rec.onnx", "mine.onnx"))
    conclude(f"RapidOCR on onnxruntime read {before} of 50 new lines rightly, and now reads {after}.", after >= 45)


if __name__ == "__main__":
    main()
