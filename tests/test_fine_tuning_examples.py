"""The examples that start from published weights, here on a tiny checkpoint."""

import json

import numpy as np
import pytest
import skimage.data
from PIL import Image

import jaxcnn as jc
from examples import finetune, pretrained_segmentation
from tests.helpers import assert_close, python
from tests.models.timm_folder import write_timm_folder

DIGITS = jc.data.digits()
PHOTOGRAPHS = {"page": skimage.data.page, "moon": skimage.data.moon}

FROM_THE_MODEL_FILE = """
import json, sys, numpy as np, PIL.Image, jaxcnn as jc
saved = jc.load_model("finetuned.safetensors")
x = np.stack([saved.preprocess(PIL.Image.open(name)) for name in sys.argv[1:]])
logits = jc.predict(saved.model, saved.params, saved.state, x)
print(json.dumps([[saved.classes[n] for n in logits.argmax(-1)], logits.tolist()]))
"""
FROM_ONNX = """
import json, sys, numpy as np, onnxruntime, PIL.Image, PIL.ImageOps
session = onnxruntime.InferenceSession("finetuned.onnx")
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
_, height, width, _ = session.get_inputs()[0].shape
photos = [PIL.Image.open(name).convert("RGB") for name in sys.argv[1:]]
x = np.stack([PIL.ImageOps.fit(one, (width, height), PIL.Image.BILINEAR) for one in photos])
(logits,) = session.run(None, {"input": x})
assert "jax" not in sys.modules
print(json.dumps([[classes[n] for n in logits.argmax(-1)], logits.tolist()]))
"""


def tiles(top):
    """Squares from two rows of each photograph, with their labels."""
    strips = [read()[top : top + 64, :320] for read in PHOTOGRAPHS.values()]
    images = np.reshape(strips, (2, 2, 32, 10, 32)).swapaxes(2, 3).reshape(40, 32, 32, 1)
    return images, np.arange(40) // 20


@pytest.mark.thorough
def test_finetune_and_label_photographs_from_both_files(tmp_path, monkeypatch):
    write_timm_folder(tmp_path / "timm", monkeypatch)
    folders = [
        finetune.write_pictures(tmp_path / name, tiles(top), PHOTOGRAPHS, 20)
        for name, top in (("train", 0), ("test", 64))
    ]
    found = finetune.main(*folders, name=tmp_path / "timm", size=16, epochs=20, out=tmp_path)
    assert found["fine-tuned"] > 0.8
    assert {path.stem for path in tmp_path.glob("*.png")} == {"confusion", "mistakes", "grad_cam"}
    assert jc.load(tmp_path / "finetuned.safetensors")[0]["head"]["bias"].shape == (2,)

    for name, read in PHOTOGRAPHS.items():
        Image.fromarray(read()[140:172, 200:248]).save(tmp_path / f"{name}.jpg")
    (labels, logits), (onnx_labels, onnx_logits) = (
        json.loads(python("-c", script, "page.jpg", "moon.jpg", cwd=tmp_path))
        for script in (FROM_THE_MODEL_FILE, FROM_ONNX)
    )
    assert labels == onnx_labels == ["page", "moon"]
    assert_close(np.array(onnx_logits), np.array(logits), 1e-4)


@pytest.mark.thorough
def test_pretrained_segmentation(tmp_path, monkeypatch):
    write_timm_folder(tmp_path / "timm", monkeypatch)
    found = pretrained_segmentation.main(
        DIGITS, tmp_path / "timm", size=(21, 26), count=256, epochs=4, out=tmp_path
    )
    # Calling every pixel background scores under 0.2.
    assert found["thawed"] > found["frozen"] > 0.2
    assert (tmp_path / "pretrained_segmentation.png").exists()
