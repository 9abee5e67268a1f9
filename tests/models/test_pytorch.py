import dataclasses
import json

import numpy as np
import optax
import pytest
import safetensors.numpy
import skimage.data
from PIL import Image

import jaxcnn as jc
from jaxcnn.models import hub
from tests.helpers import KEY, ROOT, assert_close, assert_same, normal

DENSE = jc.serial(jc.flatten(), jc.dense(1, use_bias=False))


def test_rows_after_a_flatten_are_reordered():
    params, _ = jc.models.from_torch(DENSE, (1, 1, 2, 2), {"0.weight": np.arange(4.0)[None]})
    assert params["dense_0"]["kernel"].ravel().tolist() == [0, 2, 1, 3]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({}, "layers.*dense_0"),
        ({"a.weight": normal(1, 4), "b.weight": normal(1, 1)}, r"modules \['b'\]"),
        ({"a.weight": normal(1, 4), "a.bias": normal(1)}, "left over"),
        ({"a.weight": normal(1, 5)}, r"must be \(4, 1\)"),
        ({"a.other": normal(1, 4)}, "no weight"),
    ],
)
def test_anything_unmatched_is_an_error(tensors, message):
    with pytest.raises(ValueError, match=message):
        jc.models.from_torch(DENSE, (1, 1, 2, 2), tensors)


def test_numbered_modules_go_in_numeric_order():
    model, tensors = (
        jc.serial(*[jc.dense(1, use_bias=False)] * 2),
        {"10.weight": np.full((1, 1), 10), "2.weight": np.full((1, 1), 2)},
    )
    assert jc.models.from_torch(model, (1, 1), tensors)[0]["dense_0"]["kernel"].item() == 2
    assert (
        jc.models.from_torch(model, (1, 1), tensors, ["10", "2"])[0]["dense_0"]["kernel"].item()
        == 10
    )


def test_a_real_network_gives_pytorchs_outputs():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    pairs = [
        (
            nn.Conv2d(3, 4, (3, 2), 2, 1, padding_mode="reflect"),
            jc.conv(4, (3, 2), stride=2, padding=1, padding_mode="reflect"),
        ),
        (nn.BatchNorm2d(4), jc.frozen(jc.batch_norm())),
        (
            nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
            jc.conv_transpose(6, 3, stride=2, padding=1, output_padding=1, groups=2),
        ),
        (nn.GroupNorm(2, 6), jc.group_norm(2)),
        (nn.PReLU(6), jc.prelu()),
        (
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            jc.max_pool(3, stride=2, padding=1, ceil_mode=True),
        ),
        (nn.Upsample(scale_factor=2, mode="bilinear"), jc.upsample(2, "linear")),
        (
            nn.AvgPool2d(3, 2, 1, ceil_mode=True),
            jc.avg_pool(3, stride=2, padding=1, ceil_mode=True, count_padding=True),
        ),
        (nn.AdaptiveAvgPool2d((3, 2)), jc.adaptive_avg_pool((3, 2))),
        (nn.Flatten(), jc.flatten()),
        (nn.BatchNorm1d(36), jc.batch_norm()),
        (nn.Linear(36, 5), jc.dense(5)),
        (nn.GELU(), jc.gelu()),
        (nn.LayerNorm(5), jc.layer_norm()),
    ]
    theirs, ours, x = (
        nn.Sequential(*(t for t, _ in pairs)).eval(),
        jc.serial(*(j for _, j in pairs)),
        normal(2, 9, 11, 3),
    )
    for seed, (name, tensor) in enumerate(theirs.state_dict().items()):
        if tensor.ndim == 1:
            tensor += torch.tensor(abs(normal(len(tensor), seed=seed))) * ("num" not in name) / 4
    got = jc.predict(ours, *jc.models.from_torch(ours, x, theirs.state_dict()), x)
    assert_close(got, theirs(torch.tensor(x).movedim(-1, 1)).detach().numpy(), 1e-4)

    for kind in ("rnn", "lstm", "gru"):
        theirs, ours = (
            getattr(nn, kind.upper())(3, 4, 2, batch_first=True),
            jc.serial(*[getattr(jc, kind)(4)] * 2),
        )
        got = jc.predict(ours, *jc.models.from_torch(ours, x[0], theirs.state_dict()), x[0])
        assert_close(got, theirs(torch.tensor(x[0]))[0].detach().numpy())


def test_an_order_that_cannot_be_followed_is_refused():
    own_flatten = jc.layer(lambda params, x: x.reshape(len(x), -1))
    flip, tensors = jc.layer(lambda params, x: x[:, ::-1]), {"0.weight": np.arange(4.0)[None]}
    for layers in ([own_flatten], [jc.flatten(), flip], [jc.reshape((4,))]):
        with pytest.raises(ValueError, match=r"order .*cannot"):
            jc.models.from_torch(jc.serial(*layers, jc.dense(1)), (1, 1, 2, 2), tensors)
    misnamed = dataclasses.replace(jc.relu(), kind="reshape")
    model = jc.serial(jc.flatten(), misnamed, jc.dense(1, use_bias=False))
    params, _ = jc.models.from_torch(model, (1, 1, 2, 2), tensors)
    assert params["dense_0"]["kernel"].ravel().tolist() == [0, 2, 1, 3]


def write_timm_folder(folder, monkeypatch):
    """A one-block ResNet in timm's form, under the name of a real one."""
    monkeypatch.setitem(
        hub.ARCHITECTURES,
        "resnet18",
        lambda classes: jc.models.resnet(classes, depths=(1,), width=8),
    )
    tensors = {"fc.weight": normal(5, 8), "fc.bias": normal(5)}
    for seed, (prefix, number, shape) in enumerate(
        [("", 1, (8, 3, 7, 7)), *(("layer1.0.", n, (8, 8, 3, 3)) for n in (1, 2))]
    ):
        tensors[f"{prefix}conv{number}.weight"] = normal(*shape, seed=seed) / 8
        for name, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            tensors[f"{prefix}bn{number}.{name}"] = np.full(8, value, np.float32)
    settings = {
        "input_size": [3, 32, 32],
        "crop_pct": 0.5,
        "interpolation": "bicubic",
        "mean": [0.5] * 3,
        "std": [0.25] * 3,
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps({"architecture": "resnet18", "num_classes": 5, "pretrained_cfg": settings})
    )
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return tensors


def test_a_local_folder_with_its_own_preprocessing(tmp_path, monkeypatch):
    tensors = write_timm_folder(tmp_path, monkeypatch)
    found = jc.models.pretrained(tmp_path)
    block = found.params["body"]["stage_1"]["residual_0"]["body"]
    assert_same(block["conv_1"]["kernel"], tensors["layer1.0.conv2.weight"].transpose(2, 3, 1, 0))
    picture = np.random.default_rng(0).integers(0, 256, (64, 90, 3), dtype=np.uint8)
    x = found.preprocess(Image.fromarray(picture))
    assert_same(x, picture[16:48, 29:61])
    assert_close(
        jc.activations(found.model, found.params, found.state, x[None], "scale")[0],
        (x / 255 - 0.5) * 4,
    )


def test_fit_starts_from_the_published_weights_and_a_new_head_does_not(tmp_path, monkeypatch):
    write_timm_folder(tmp_path, monkeypatch)
    base, x = jc.models.pretrained(tmp_path), normal(2, 8, 8, 3)
    assert_same(jc.fit(base.model, optax.sgd(0.0), (x, np.arange(2)), key=KEY).params, base.params)
    assert base.model.fingerprint == jc.models.pretrained(tmp_path).model.fingerprint is not None
    probe = jc.replace(jc.replace(base.model, "head", lambda _: jc.dense(2)), "body", jc.frozen)
    expected = jc.transfer(probe, KEY, x, base.params, base.state, fresh=["head"])
    assert_close(probe.init(KEY, x), expected)


def test_an_unknown_architecture_lists_the_known_ones(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        jc.models.pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"architecture": "vit_base"}')
    with pytest.raises(ValueError, match=r"'vit_base'.*resnet18.*vgg16.*convnext_atto"):
        jc.models.pretrained(tmp_path)


@pytest.mark.download
@pytest.mark.parametrize(
    "name", ["resnet18.a1_in1k", "resnet50.a1_in1k", "vgg16.tv_in1k", "convnext_atto.d2_in1k"]
)
def test_published_weights_give_timms_logits(name):
    """`tests/fixtures/timm_logits.py` made the expected values with timm itself."""
    found, expected = (
        jc.models.pretrained(f"timm/{name}"),
        np.load(ROOT / "tests/fixtures/timm_logits.npz"),
    )
    photos = skimage.data.chelsea(), skimage.data.coffee(), skimage.data.rocket()
    x = np.stack([found.preprocess(Image.fromarray(photo)) for photo in photos])
    assert x.sum((1, 2, 3)).tolist() == expected[f"{name}/pixel sums"].tolist()
    assert abs(jc.predict(found.model, found.params, found.state, x) - expected[name]).max() < 1e-3


@pytest.mark.parametrize(
    ("first", "order"), [(jc.identity(), [0, 1, 2, 3]), (jc.max_pool((1,)), [0, 2, 1, 3])]
)
def test_a_sequence_is_reordered_only_after_a_window(first, order):
    model = jc.serial(first, **DENSE.children)
    params, _ = jc.models.from_torch(model, (1, 2, 2), {"0.weight": np.arange(4.0)[None]})
    assert params["dense_0"]["kernel"].ravel().tolist() == order
