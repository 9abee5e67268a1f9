import functools

import jax
import numpy as np
import optax
import pytest
import skimage.data
from PIL import Image

import jaxcnn as jc
from jaxcnn.core.matching import one_tree
from tests.helpers import KEY, ROOT, assert_close, assert_same, quickly
from tests.models.timm_folder import write_timm_folder

#: `tests/fixtures/timm_logits.py` made these with timm itself.
TIMM = dict(np.load(ROOT / "tests/fixtures/timm_logits.npz"))
PICTURE = np.random.default_rng(0).integers(0, 256, (64, 90, 3), dtype=np.uint8)
IMAGES = PICTURE[:32, :8].reshape(4, 8, 8, 3)


@pytest.fixture
def write(tmp_path, monkeypatch):
    return functools.partial(write_timm_folder, tmp_path, monkeypatch)


@pytest.fixture
def load(tmp_path):
    return functools.partial(jc.models.pretrained, tmp_path)


def outputs(found, x=IMAGES):
    return quickly(
        lambda *given: found.model.apply(*given, jc.eval_mode())[0], found.params, found.state, x
    )


@pytest.mark.download
@pytest.mark.parametrize("name", [name for name in TIMM if name.endswith("in1k")])
def test_published_weights_give_timms_logits(name):
    found = jc.models.pretrained(f"timm/{name}")
    photos = skimage.data.chelsea(), skimage.data.coffee(), skimage.data.rocket()
    x = np.stack([found.preprocess(Image.fromarray(photo)) for photo in photos])
    assert x.sum((1, 2, 3)).tolist() == TIMM[f"{name}/pixel sums"].tolist()
    assert abs(jc.predict(found.model, found.params, found.state, x) - TIMM[name]).max() < 1e-4


def test_a_local_folder_with_its_own_preprocessing(write, load):
    tensors, found = write(), load()
    block = found.params["body"]["stage_1"]["residual_0"]["body"]
    assert_same(block["conv_1"]["kernel"], tensors["layer1.0.conv2.weight"].transpose(2, 3, 1, 0))
    x = found.preprocess(Image.fromarray(PICTURE))
    assert_same(x, PICTURE[16:48, 29:61])
    scaled, _ = found.model["scale"].apply({}, {}, x[None], jc.eval_mode())
    assert_close(scaled[0], (x / 255 - [0.25, 0.5, 0.75]) * 4)
    assert_same(found.model.init(KEY, x[None]), (found.params, found.state))
    assert found.model.fingerprint == load().model.fingerprint is not None
    with pytest.raises(ValueError, match="scaled already"):
        jc.predict(found.model, found.params, found.state, IMAGES / 255)


def test_squashing_is_timms(write, load):
    write({"crop_mode": "squash", "crop_pct": 0.8, "interpolation": "bilinear"})
    assert_same(load().preprocess(Image.fromarray(skimage.data.chelsea())), TIMM["squashed"])


def test_with_no_head_the_outputs_are_features(write, load):
    tensors = write()
    logits, features = outputs(load()), outputs(load(classes=0))
    assert_close(features @ tensors["fc.weight"].T + tensors["fc.bias"], logits)
    write(num_classes=0)
    assert_same(outputs(load()), features)
    assert load(classes=2).params["head"]["kernel"].shape == (8, 2)


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        (list("abcde"), None, list("abcde")),
        ({"4": "e", "0": "a"}, None, list("a123e")),
        (list("abc"), None, None),
        (list("abcde"), 5, None),
        (list("abcde"), ("cat", "dog"), ["cat", "dog"]),
    ],
)
def test_class_names_are_those_of_the_head(write, load, labels, classes, expected):
    write(label_names=labels)
    assert load(classes).classes == expected


def test_other_channels_keep_the_first_filters_response(write, load):
    write({"mean": [0.5] * 3})
    grey, colour, six = (load(channels=count) for count in (1, 3, 6))
    assert_close(outputs(grey, IMAGES[..., :1]), outputs(colour, IMAGES[..., [0, 0, 0]]))
    assert grey.preprocess(Image.fromarray(PICTURE)).shape == (32, 32, 1)
    with pytest.raises(ValueError, match="takes 6 channels"):
        six.preprocess(Image.fromarray(PICTURE))
    write()
    assert_close(outputs(load(channels=6), np.tile(IMAGES, 2)), outputs(load()))


@pytest.mark.parametrize("freezes", [True, False])
def test_fit_and_sweep_start_from_the_published_body_and_a_new_head(write, load, freezes):
    write()
    published, base = load(), load(classes=5)
    model = jc.replace(base.model, "body", jc.frozen) if freezes else base.model
    data, rate = (IMAGES, np.arange(4)), 1e-3

    before = one_tree(published.params, published.state)
    swept = jc.sweep(lambda: (model, optax.sign_sgd(rate)), [{"seed": 0}], data, key=KEY)
    for run in (jc.fit(model, optax.sign_sgd(rate), data, key=KEY), swept.best):
        after = one_tree(run.params, run.state)
        moved = {path: float(abs(after[path] - before[path]).max()) for path in before}
        assert moved.pop("head/kernel") > 0.5
        kernels = [moved[path] for path in moved if path.endswith("kernel")]
        assert kernels == pytest.approx([0 if freezes else rate] * 3, abs=1e-6)
        assert (moved["body/stem/batch_norm_0/var"] == 0) == freezes


def test_a_new_head_follows_the_key(write, load):
    write()
    model = load(classes=2).model
    first, second = (model.init(jax.random.key(seed), IMAGES)[0] for seed in (1, 2))
    assert_same(first["body"], second["body"])
    assert (first["head"]["kernel"] != second["head"]["kernel"]).all()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "tf_efficientnet_b0"}, r"'tf_efficientnet_b0'.*resnet18.*regnety_002"),
        ({"architecture": "resnetblur18"}, "'resnetblur18'"),
        ({"model_args": {"act_layer": "silu"}}, "act_layer='silu'"),
        ({"model_args": {"drop_rate": 0.1, "output_stride": 8}}, "output_stride=8"),
        ({"model_args": {"global_pool": "max"}}, "global_pool='max'"),
        ({"model_args": {"in_chans": 1}}, "for 1 channels"),
        ({"model_args": "wide"}, "is not timm's"),
        ({"global_pool": "avgmax"}, "'avgmax'"),
        ({"settings": {"crop_mode": "border"}}, "'border'"),
        ({"settings": {"interpolation": "random"}}, "'random'"),
        ({"settings": {"input_size": [3, 32, 64]}}, "32×64"),
        ({"num_classes": 4}, "does not hold timm's resnet18"),
    ],
)
def test_a_variant_that_computes_something_else_is_refused(write, load, config, message):
    write(**config)
    with pytest.raises(ValueError, match=message):
        load()


def test_model_args_that_change_nothing_are_taken(write, load):
    write(model_args={"global_pool": "avg", "in_chans": 3, "drop_path_rate": 0.1})
    assert load().params["head"]["kernel"].shape == (8, 5)


def test_bad_arguments_and_files_are_named(write, load, tmp_path):
    for arguments in ({"classes": -1}, {"classes": "cat"}, {"classes": []}, {"channels": 0}):
        with pytest.raises(ValueError, match=f"{next(iter(arguments))} must be"):
            load(**arguments)
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        load()
    write()
    for file in ("model.safetensors", "config.json"):
        (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:50])
        with pytest.raises(ValueError, match=f"{file} is cut off"):
            load()
