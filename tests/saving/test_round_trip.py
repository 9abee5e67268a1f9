"""A model comes back from its file as it was."""

import functools
import inspect
import json
import operator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.nn import initializers
from PIL import Image

import jaxcnn as jc
from jaxcnn.core.layer import is_factory
from jaxcnn.core.paths import rewrite_leaves
from jaxcnn.io import files
from jaxcnn.saving import names
from jaxcnn.saving.limits import require_within_limits
from jaxcnn.saving.reader import Reader
from jaxcnn.saving.writer import Writer
from tests.helpers import KEY, ROOT, assert_close, assert_same, blobs, normal, small_model
from tests.layers.catalogue import CATALOGUE, IMAGES, ROWS
from tests.models.timm_folder import write_timm_folder
from tests.saving.common import any_weights, round_trip

FIXTURE = ROOT / "tests/fixtures/version-2"
#: These entries of the catalogue hold functions of the tests' own.
OWN_CODE = {"layer", "embedding", "module"}


def without_weights(model):
    return rewrite_leaves(model, lambda path, leaf: leaf.without_weights or leaf)


def test_every_public_layer_has_a_name():
    public = {name for name in jc.__all__ if is_factory(getattr(jc, name))}
    assert public - {"replace", "with_weights"} <= names.LAYERS.keys()
    assert all(names.LAYERS[name] is getattr(jc, name) for name in public & names.LAYERS.keys())


@pytest.mark.parametrize("name", sorted(CATALOGUE.keys() - OWN_CODE))
def test_each_layer(tmp_path, name):
    make, shape = CATALOGUE[name]
    model = make(0.3)
    assert repr(round_trip(tmp_path, model, shape).model) == repr(model)


SETTINGS = {
    "numpy": jc.normalize(np.array([0.1, 0.2, 0.3]), jnp.array([1, 2, 3], jnp.bfloat16)),
    "scalars": jc.serial(jc.dense(np.int64(2), use_bias=np.False_), jc.dropout(np.float32(0.1))),
    "dtypes": jc.serial(*map(jc.cast, ["float16", np.dtype("float32"), jnp.bfloat16, np.float32])),
    "pairs": jc.conv(2, [3, 1], padding=((1, 0), (0, 2)), dilation=(2, 1)),
    "functions": jc.serial(jc.dense(2, jax.nn.gelu), jc.squeeze_excite(2, gate=jax.nn.swish)),
    "partial": jc.dense(2, functools.partial(jax.nn.leaky_relu, negative_slope=0.3)),
    "op": jc.elementwise(jnp.abs, op=jc.ops.Elementwise()),
    "merge": jc.parallel(jc.parallel(jc.relu(), jc.tanh(), merge=operator.mul), merge=jnp.exp),
    "names": jc.serial(**{"a b": jc.relu(), "kind": jc.dense(2), "layers": jc.serial()}),
    "embedding": jc.serial(jc.cast(jnp.int32), jc.embedding(3, 2)),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_kind_of_setting(tmp_path, name):
    model = round_trip(tmp_path, SETTINGS[name], IMAGES).model
    assert repr(model) == repr(SETTINGS[name])
    assert name != "op" or model.op == jc.ops.Elementwise()


def test_initialisers_draw_what_they_did(tmp_path):
    made = [
        initializers.glorot_uniform(),
        initializers.variance_scaling(0.3, "fan_out", "uniform"),
        initializers.uniform(0.5),
        initializers.constant(np.arange(6.0)),
        initializers.ones,
    ]
    model = jc.serial(*(jc.dense(6, kernel_init=one) for one in made), jc.dense(6))
    loaded = without_weights(round_trip(tmp_path, model, ROWS, trace=False).model)
    assert_same(loaded.init(KEY, ROWS), model.init(KEY, ROWS))


@pytest.mark.parametrize("name", sorted(names.INITIALIZERS))
def test_each_of_jaxs_initialisers_is_recognised(name):
    make = names.INITIALIZERS[name]
    first = next(iter(inspect.signature(make).parameters))
    rest = ("fan_in", "normal") if "variance" in name else ()
    node = Writer().value(make(0.7, *rest, dtype=jnp.float16))
    assert (node["settings"][first], node["settings"]["dtype"]) == (0.7, {"dtype": "float16"})
    assert Writer().value(Reader({}, {}).value(node)) == node


TINY = jc.models.resnet(3, depths=(1, 1), width=2)
SURGERY = {
    "replace": lambda: jc.replace(TINY, "head", lambda _: jc.dense(5)),
    "frozen": lambda: jc.replace(TINY, "body/stem", lambda stem: jc.remat(jc.frozen(stem))),
    "indexing": lambda: jc.frozen(TINY)["body/stem"],
    "features": lambda: jc.features(TINY, ["body/stem", "body/stage_2/residual_0/shortcut"]),
    "spectral_norm": lambda: jc.spectral_norm(held(TINY["body/stem"])),
    "with_weights": lambda: held(jc.features(jc.frozen(TINY), "body/stem")),
    "encoder_unet": lambda: jc.models.encoder_unet(TINY["body/stem"], width=2),
    "feature_pyramid": lambda: jc.replace(
        jc.models.feature_pyramid(TINY["body/stem"], width=2), "pyramid/smooth_0", jc.frozen
    ),
    "sliding": lambda: jc.models.vgg(2, depths=(1,), width=1, sliding=True),
}


def held(model):
    return jc.with_weights(model, *any_weights(model, (2, 16, 16, 3)))


@pytest.mark.parametrize("name", SURGERY)
def test_after_surgery(tmp_path, name):
    model = SURGERY[name]()
    assert repr(round_trip(tmp_path, model, (2, 16, 16, 3)).model) == repr(model)


def architectures():
    for name in jc.models.__all__:
        build = getattr(jc.models, name)
        if is_factory(build):
            parameters = inspect.signature(build).parameters
            if all(one.default is not one.empty for one in parameters.values()):
                yield name


@pytest.mark.thorough
@pytest.mark.parametrize("name", list(architectures()))
def test_each_architecture(name):
    model = getattr(jc.models, name)()
    description = json.loads(json.dumps(Writer().layer(model)))
    require_within_limits(description)
    assert model.fingerprint is not None
    assert Reader({}, {}).layer(description).fingerprint == model.fingerprint


def test_it_predicts_the_same_bits_and_trains_on_from_its_weights(tmp_path):
    model, data, path = small_model(), blobs(8), tmp_path / "model.safetensors"
    weights = any_weights(model, data[0])
    jc.save(path, *weights, model=model, classes=np.array(["a", "ß", "c"]))
    saved = jc.load_model(path)
    assert (saved.classes, saved.preprocess) == (["a", "ß", "c"], None)
    assert_same(jc.load(path, model), weights)
    got = jc.predict(saved.model, saved.params, saved.state, data[0])
    assert_same(got, jc.predict(model, *weights, data[0]))
    assert str(jc.summary(saved.model, data[0])) == str(jc.summary(model, data[0]))

    options = {"key": KEY, "epochs": 1, "batch_size": 8}
    ours = jc.fit(saved.model, optax.sgd(0.1), data, **options)
    theirs = jc.fit(model, optax.sgd(0.1), data, params=weights[0], state=weights[1], **options)
    assert_same((ours.params, ours.state), (theirs.params, theirs.state))


def test_a_pretrained_model_with_a_new_head_and_its_preprocessing(tmp_path, monkeypatch):
    write_timm_folder(tmp_path, monkeypatch)
    base, path = jc.models.pretrained(tmp_path, classes=["cat", "dog"]), tmp_path / "tuned"
    extras = {"classes": base.classes, "preprocess": base.preprocess}
    jc.save(path, base.params, base.state, model=base.model, **extras)
    saved = jc.load_model(path)
    assert (repr(saved.model), saved.classes) == (repr(base.model), ["cat", "dog"])
    # The new head starts from the file too, whatever the key.
    assert_same(saved.model.init(jax.random.key(5), (1, 32, 32, 3)), (base.params, base.state))
    picture = Image.fromarray(np.uint8(60 * abs(normal(50, 70, 3))))
    picture.save(tmp_path / "picture.png")
    assert_same(saved.preprocess(tmp_path / "picture.png"), base.preprocess(picture))


@pytest.mark.parametrize(
    "preprocess",
    [
        {"size": (3, 4), "mean": [0.5], 1: None},
        jc.serial(jc.resize(4), jc.rescale(2)),
        functools.partial(jc.data.read_image, size=8, grey=True),
    ],
)
def test_other_preprocessing(tmp_path, preprocess):
    jc.save(tmp_path / "model", {}, {}, model=jc.relu(), preprocess=preprocess)
    assert repr(jc.load_model(tmp_path / "model").preprocess) == repr(preprocess)


def test_a_folders_reader(tmp_path):
    (tmp_path / "a").mkdir()
    picture = Image.fromarray(np.uint8(60 * abs(normal(50, 70, 3))))
    picture.save(tmp_path / "a/picture.png")
    folder = jc.data.image_folder(tmp_path, (8, 12), grey=True, crop=False)
    jc.save(tmp_path / "model", {}, {}, model=jc.relu(), preprocess=folder.read)
    read = jc.load_model(tmp_path / "model").preprocess
    for given in (picture, tmp_path / "a/picture.png"):
        assert_same(read(given), np.asarray(folder.arrays()[0][0]))


def test_the_committed_file_gives_what_it_gave():
    saved = jc.load_model(FIXTURE / "model.safetensors")
    expected = files.read(FIXTURE / "model_outputs.safetensors")[0]
    got = jc.predict(saved.model, saved.params, saved.state, expected["x"])
    assert_close(got, expected["y"])
    assert saved.classes == ["cat", "dog"]
    assert saved.preprocess(Image.new("L", (30, 20))).shape == (8, 8, 3)


def test_no_name_or_setting_that_a_file_may_hold_has_gone():
    pinned = json.loads((FIXTURE / "model_names.json").read_text())
    for table in ("LAYERS", "RECORDS"):
        for name, settings in pinned[table].items():
            parameters = inspect.signature(getattr(names, table)[name]).parameters
            assert set(settings.split()) <= parameters.keys(), name
    for table in ("FUNCTIONS", "INITIALIZERS", "DTYPES"):
        assert set(pinned[table].split()) <= getattr(names, table).keys()
