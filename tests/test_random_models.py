"""Random models from all the layers."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcnn as jc
from tests.helpers import KEY, assert_close, assert_same, jiggled, normal, quickly
from tests.layers.catalogue import CATALOGUE


def adapter(shape):
    return jc.serial(jc.flatten(), jc.dense(int(np.prod(shape[1:]))), jc.reshape(shape[1:]))


@st.composite
def models(draw):
    layers = [jc.conv(3, 3), jc.relu(), jc.max_pool(2, stride=1, padding="same")]
    for name in draw(st.lists(st.sampled_from(sorted(CATALOGUE)), min_size=3, max_size=4)):
        make, shape = CATALOGUE[name]
        wrap = draw(
            st.sampled_from(
                [jc.serial, jc.remat, jc.frozen, lambda one: jc.parallel(one, one, merge="sum")]
            )
        )
        layers += [adapter(shape), wrap(make(0.3))]
    return jc.serial(*layers)


@settings(max_examples=8)
@given(models())
def test_shapes_gradients_fusion_and_saving(tmp_path_factory, model):
    x, mode = normal(4, 5, 6, 3), jc.train_mode(KEY)
    params, state = jiggled(quickly(model.init, KEY, x))
    direction = jax.tree.map(lambda leaf: normal(*leaf.shape, seed=1), params)

    def measure(forward):
        def loss(params):
            y = forward(params)
            return jnp.sin(y).mean(), y

        def both(params):
            return jax.grad(loss, has_aux=True)(params), jax.jvp(
                loss, (params,), (direction,), has_aux=True
            )[1]

        return quickly(both, params)

    (grads, y), slope = measure(lambda p: model.apply(p, state, x, mode)[0])
    (unfused_grads, unfused), _ = measure(lambda p: jc.activations(model, p, state, x, "", mode))
    assert y.shape == jc.summary(model, x).output.shape
    assert_close((y, grads), (unfused, unfused_grads), 1e-3)
    assert_close(slope, sum(jax.tree.leaves(jax.tree.map(np.vdot, grads, direction))), 1e-3)

    path = tmp_path_factory.mktemp("model") / "weights"
    jc.save(path, params, state)
    assert_same(jc.load(path, model), (params, state))
