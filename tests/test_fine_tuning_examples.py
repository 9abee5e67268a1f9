"""The examples that start from published weights, here on a tiny checkpoint."""

import jaxcnn as jc
from examples import finetune, pretrained_segmentation
from tests.models.timm_folder import write_timm_folder

DIGITS = jc.data.digits()


def test_finetune(tmp_path, monkeypatch):
    write_timm_folder(tmp_path / "timm", monkeypatch)
    folders = [
        finetune.write_pictures(tmp_path / name, getattr(DIGITS, name), "01", 20)
        for name in ("train", "test")
    ]
    found = finetune.main(*folders, name=tmp_path / "timm", size=16, epochs=20, out=tmp_path)
    assert found["fine-tuned"] > 0.8
    assert {path.stem for path in tmp_path.glob("*.png")} == {"confusion", "mistakes", "grad_cam"}
    assert jc.load(tmp_path / "finetuned.safetensors")[0]["head"]["bias"].shape == (2,)


def test_pretrained_segmentation(tmp_path, monkeypatch):
    write_timm_folder(tmp_path / "timm", monkeypatch)
    found = pretrained_segmentation.main(
        DIGITS, tmp_path / "timm", size=(21, 26), count=256, epochs=4, out=tmp_path
    )
    # Calling every pixel background scores under 0.2.
    assert found["thawed"] > found["frozen"] > 0.2
    assert (tmp_path / "pretrained_segmentation.png").exists()
