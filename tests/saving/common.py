"""What the tests of model files share."""

import re

import jax
import numpy as np

import jaxcnn as jc
from jaxcnn.core.layer import init_shapes
from jaxcnn.core.paths import walk
from jaxcnn.core.shapes import abstract
from jaxcnn.io import files
from tests.helpers import KEY, assert_same, normal


def any_weights(model, x):
    """Positive weights of the right shapes, with nothing compiled."""
    leaves, structure = jax.tree.flatten(init_shapes(model, x))
    drawn = [abs(normal(*leaf.shape, seed=seed)) / 4 for seed, leaf in enumerate(leaves)]
    return structure.unflatten(drawn)


def program(model, params, state, x, mode):
    """All that the model computes: its trace, and the constants in it."""
    traced = jax.make_jaxpr(model.apply)(params, state, x, mode)
    return re.sub("0x[0-9a-f]+", "", str(traced)), [np.asarray(c).tolist() for c in traced.consts]


def round_trip(folder, model, x, layers=None, *, trace=True):
    """Save and load twice over, check that nothing has changed, and give what was loaded."""
    weights, first, second = any_weights(model, x), folder / "first", folder / "second"
    jc.save(first, *weights, model=model)
    saved = jc.load_model(first, layers)
    jc.save(second, saved.params, saved.state, model=saved.model)
    assert files.read(second)[1] == files.read(first)[1]
    assert [path for path, _ in walk(saved.model)] == [path for path, _ in walk(model)]
    assert_same((saved.params, saved.state), weights)
    if trace:
        assert_same(saved.model.init(KEY, x), weights)
        example = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), abstract(x))
        case = *weights, example, jc.train_mode(KEY)
        assert program(saved.model, *case) == program(model, *case)
    return saved
