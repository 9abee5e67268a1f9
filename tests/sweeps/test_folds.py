"""Cross-validation as a sweep."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image

import jaxcnn as jc
from jaxcnn.training import compiled
from tests.compiles import counting_compiles
from tests.helpers import KEY, linear_model
from tests.training.common import X, Y, assert_equals_fit

#: Their training sets have 3, 2 and 2 batches of 16, and their validation sets under one, or two.
HELD_OUT = [range(9), range(9, 30), range(30, 62)]


def on_fold(lr, fold):
    held = np.isin(np.arange(len(X)), HELD_OUT[fold])
    data = {"data": (X[~held], Y[~held]), "validation": (X[held], Y[held])}
    return {"model": linear_model(), "optimizer": optax.sgd(lr), **data}


def scripted(losses, **options):
    """A sweep in which a fold of the configuration `name` always has `losses[name][fold]`."""

    def build(name, fold):
        model = jc.layer(lambda params, x: x[:, 0], lambda key, x: {"unused": jnp.zeros(())})
        data = np.full((4, 1), losses[name][fold], np.float32), np.zeros(4, np.float32)
        return {"model": model, "optimizer": optax.set_to_zero(), "data": data}

    space = jc.grid(name=list(losses), fold=[0, 1])
    return jc.sweep(build, space, key=KEY, epochs=2, loss=lambda outputs, _: outputs, **options)


@pytest.mark.parametrize("halving", [False, 2])
def test_the_best_is_of_the_best_mean_and_not_of_the_easiest_fold(halving):
    found = scripted({"lucky": [1.0, 9.0], "steady": [4.0, 3.0]}, halving=halving)
    assert found.best.config == {"name": "steady", "fold": 1}
    assert [trial.epochs for trial in found.trials] == [1 if halving else 2] * 2 + [2, 2]
    rows = [(row["config"], row["mean"], row["folds"]) for row in found.over_seeds()]
    assert rows == [({"name": "steady"}, 3.5, 2), ({"name": "lucky"}, 5, 2)]


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"steps_per_epoch": 5, "ema": 0.5}, marks=pytest.mark.thorough)]
)
def test_unequal_folds_compile_once_and_equal_their_lone_fits(options):
    def cross_validate(folds):
        compiled.clear()
        space = jc.grid(lr=[0.03, 0.1], fold=folds, seed=[0, 1])
        with counting_compiles() as compiles:
            found = jc.sweep(on_fold, space, key=KEY, epochs=2, batch_size=16, **options)
        return found, len(compiles)

    cross_validate([1])  # JAX keeps its programs for single operations.
    (_, for_one), (found, for_three) = cross_validate([1]), cross_validate([0, 1, 2])
    assert for_three == for_one
    assert [(row["seeds"], row["folds"]) for row in found.over_seeds()] == [(2, 3)] * 2
    for trial in found.trials[1:6:2]:
        assert_equals_fit(trial, on_fold(trial.config["lr"], trial.config["fold"]), **options)


@pytest.mark.thorough
def test_streams_that_build_makes_anew_share_their_programs(tmp_path):
    for number, image in enumerate(np.random.default_rng(0).integers(256, size=(8, 4, 4))):
        Image.fromarray(image.astype(np.uint8)).save(tmp_path / f"{number}.png")
    images = jc.data.image_files(sorted(tmp_path.iterdir()), [0, 1] * 4, 4)

    def build(lr, fold):
        train, held_out = jc.data.folds(images, 2)[fold]
        data = {"data": train.stream(2, balanced=True), "validation": held_out.stream(2)}
        return {"model": linear_model(), "optimizer": optax.sgd(lr), **data}

    def cross_validate(**space):
        compiled.clear()
        with counting_compiles() as compiles:
            found = jc.sweep(build, jc.grid(**space), key=KEY, epochs=2)
        return found, len(compiles)

    _, for_few = cross_validate(lr=[0.1, 0.2], fold=[0])
    found, for_more = cross_validate(lr=[0.1, 0.2, 0.3, 0.4], fold=[0, 1])
    assert for_more <= for_few
    assert_equals_fit(found.trials[-1], build(0.4, 1), batch_size=128)
