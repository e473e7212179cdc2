"""A resized head goes back to Paddle. `make check CHECK=paddle-heads` has real Paddle run such files."""

import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.convert import paddle
from graphrt.edit import resize_head
from tests.convert.paddle.files import arrays
from tests.edit.models import close
from tools.check.paddle_ops import recorded

KEEP = [1, 0, 1]


def written_back(source, folder, keep=KEEP):
    resized = resize_head(graphrt.load(source), len(keep), keep)
    graphrt.export_weights(resized.params, source, folder)
    back = graphrt.load(folder)
    assert back.program.outputs == resized.program.outputs and back.program.params == resized.program.params
    return back


def check_against_paddle(back, source, *, softmax):
    got, want = (
        next(iter(back.run(arrays(source / "io_0.npz", "in")).values())),
        arrays(source / "io_0.npz", "out")["0"],
    )
    want = want[..., KEEP]
    close(got, want / want.sum(-1, keepdims=True) if softmax else want, 1e-4)


@pytest.mark.parametrize("format_", ["legacy", "pir"])
@pytest.mark.parametrize("case", ["ListedClasses", "ComputedClasses"])
def test_the_count_in_a_reshape_is_rewritten(case, format_, tmp_path):
    source = recorded.unpack(f"{case}_{format_}", tmp_path)
    check_against_paddle(written_back(source, tmp_path / "new"), source, softmax=case == "ListedClasses")


@pytest.mark.parametrize("case", ["mtcnn_rnet_fluid", "mtcnn_pnet_fluid_combined", "ppocr_v2_cls_legacy"])
def test_published_models(case, corpus, tmp_path):
    source = corpus / "paddle" / case
    check_against_paddle(written_back(source, tmp_path / "new"), source, softmax=True)


def test_the_dictionary_in_the_settings_follows(tmp_path):
    source = recorded.unpack("ListedClasses_pir", tmp_path)
    settings = "PostProcess:\n  character_dict:\n  - '!'\n  - 　\n  - '-'\n  name: CTCLabelDecode\n"
    (source / "model.yml").write_text(settings, "utf-8")
    params = resize_head(graphrt.load(source), 5).params
    paddle.export_weights(params, source, tmp_path / "new", {"character": 'é\n"\n#\n'})
    listed = '  character_dict:\n  - "é"\n  - "\\U00000022"\n  - "#"\n'
    assert (tmp_path / "new/model.yml").read_text("utf-8") == f"PostProcess:\n{listed}  name: CTCLabelDecode\n"
    with pytest.warns(UserWarning, match="character_dict in .*model.yml is empty"):
        graphrt.export_weights(params, source, tmp_path / "new")
    assert "character_dict: []\n  name" in (tmp_path / "new/model.yml").read_text("utf-8")


def test_weights_that_do_not_make_a_head_are_refused(tmp_path):
    source = recorded.unpack("ListedClasses_legacy", tmp_path)
    params = resize_head(graphrt.load(source), 5).params
    weight, bias = sorted(params, key=lambda name: -params[name].ndim)
    for given, message in [
        ({weight: params[weight]}, f"no such weights for '{bias}'"),
        (params | {bias: np.zeros(4, np.float32)}, r"has shape \(5,\), but the new value has shape \(4,\)"),
        ({bias: params[bias]}, r"has shape \(6,\)"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            graphrt.export_weights(given, source, tmp_path / "new")
    source = recorded.unpack("Translator_pir", tmp_path)
    with pytest.raises(GraphrtError, match="The head shared .* Save the model as ONNX"):
        graphrt.export_weights(resize_head(graphrt.load(source), 5).params, source, tmp_path / "new")
    assert not (tmp_path / "new").exists()
