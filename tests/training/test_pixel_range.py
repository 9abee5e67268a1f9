"""Images that are scaled twice give wrong answers and no error, unless they are noticed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcnn as jc
from tests.helpers import KEY, blobs, linear_model

IMAGES, LABELS = blobs(8)
UNIT = IMAGES / np.float32(255)
MODEL = linear_model()
WEIGHTS = MODEL.init(KEY, IMAGES)
SCALED = {
    "0 to 1": UNIT,
    "0 to 1, and dark": UNIT / 50,
    "0 to 1, with overshoot": 1.2 * UNIT - 0.1,
    "in float64": IMAGES / 255,
    "in bfloat16": UNIT.astype(jnp.bfloat16),
    "-1 to 1": 2 * UNIT - 1,
    "standardised": (UNIT - 0.45) / 0.225,
    "after a black batch": np.concatenate([0 * UNIT] * 20 + [UNIT]),
}
UNSCALED = {
    "float": IMAGES.astype(np.float32),
    "black": 0 * UNIT,
    "dark uint8": (IMAGES > 150).astype(np.uint8),
    "dark floats": (IMAGES > 150).astype(np.float32),
    "dark and resized": 2 * UNIT,
    "after many that are all but black": np.concatenate([UNIT] * 20 + [255 * UNIT]),
}


def refused():
    return pytest.raises(ValueError, match=r"scaled already.*x \* 255")


@pytest.mark.parametrize("name", SCALED)
def test_scaled_images_are_refused(name):
    with refused():
        jc.predict(MODEL, *WEIGHTS, SCALED[name], batch_size=8)


@pytest.mark.parametrize("name", UNSCALED)
def test_dark_and_float_images_pass(name):
    x, head = UNSCALED[name], WEIGHTS[0]["dense_0"]
    expected = x.reshape(len(x), -1) / 255 @ np.asarray(head["kernel"])
    np.testing.assert_allclose(jc.predict(MODEL, *WEIGHTS, x, batch_size=8), expected, atol=1e-5)


def test_evaluate_and_streams_notice():
    for data in ((UNIT, LABELS), [(UNIT, LABELS)], iter([(UNIT, LABELS)])):
        with refused():
            jc.evaluate(MODEL, *WEIGHTS, data)


@pytest.mark.parametrize(
    "model",
    [
        jc.rescale(1 / 127.5, -1),
        jc.normalize([124], [58]),
        jc.serial(jc.random_flip(), jc.resize(4), jc.frozen(MODEL)),
        jc.module(lambda m, x: jax.vmap(m.each)(x[:, None]), each=jc.rescale(1 / 255)),
        jc.parallel(jc.serial(jc.rescale(255), MODEL), MODEL),
        jc.module(lambda m, x: m.inner(x), inner=jc.features(MODEL, "flatten_0")),
    ],
)
def test_the_scaling_is_found_in_any_form_and_place(model):
    with refused():
        jc.predict(model, *model.init(KEY, UNIT), UNIT)


def test_each_input_is_judged_on_its_own():
    model = jc.parallel(jc.serial(jc.select("image"), MODEL), jc.select("other"), merge=None)
    weights = model.init(KEY, {"image": IMAGES, "other": UNIT})
    assert jc.predict(model, *weights, {"image": IMAGES, "other": UNIT})[0].shape == (8, 3)
    with refused():
        jc.predict(model, *weights, {"image": UNIT, "other": IMAGES})


def test_models_that_take_scaled_images_pass():
    for model in (jc.normalize(0.5, 0.25), jc.serial(jc.rescale(255), jc.rescale(1 / 255))):
        assert jc.predict(model, {}, {}, UNIT).max() > 0.9


def test_fit_and_sweep_notice_in_training_and_validation_data():
    def build(rate):
        return MODEL, optax.sgd(rate)

    for data, validation in (((UNIT, LABELS), None), ((IMAGES, LABELS), (UNIT, LABELS))):
        with refused():
            jc.fit(*build(0.1), data, validation=validation, key=KEY)
        with refused():
            jc.sweep(build, jc.grid(rate=[0.1]), data, validation=validation, key=KEY)
    found = jc.sweep(build, jc.grid(rate=[0.1]), (IMAGES, LABELS), key=KEY)
    with refused():
        found.predict(UNIT)


def test_an_augmentation_may_undo_the_scaling():
    def restore(key, x, y):
        return 255 * x, y

    runs = [
        jc.fit(MODEL, optax.sgd(0.1), (x, LABELS), key=KEY, augment=augment)
        for x, augment in ((UNIT, restore), (IMAGES, None))
    ]
    assert runs[0].history["loss"] == pytest.approx(runs[1].history["loss"])
