import jax
import jax.numpy as jnp
import pytest

import jaxcnn as jc
from tests.helpers import KEY, assert_close, normal, quickly

X = normal(4, 5, 3)


def blocks(count):
    return [
        jc.serial(jc.residual(jc.serial(jc.dense(3), jc.batch_norm(), jc.dropout(0.5))), jc.tanh())
        for _ in range(count)
    ]


def test_equal_blocks_share_one_trace():
    model = jc.serial(*blocks(5))
    traced = jax.make_jaxpr(model.apply)(*model.init(KEY, X), X, jc.train_mode(KEY))
    calls = [eqn.params["jaxpr"] for eqn in traced.eqns if eqn.params.get("name") == "repeated"]
    assert len(calls) == 4
    assert len(set(map(id, calls))) == 1


@pytest.mark.parametrize("mode", [jc.train_mode(KEY), jc.eval_mode()])
def test_each_keeps_its_own_weights_state_and_key(mode):
    model = jc.serial(*blocks(4))
    params, state = model.init(KEY, X)

    def by_hand(params, state, x, mode):
        updated = {}
        for name, block in model.children.items():
            x, updated[name] = block.apply(params[name], state[name], x, mode.fold(name))
        return x, updated

    def gradients(apply):
        def loss(params, x):
            y, updated = apply(params, state, x, mode)
            return jnp.sin(y).sum(), (y, updated)

        return quickly(jax.grad(loss, (0, 1), has_aux=True), params, X)

    assert_close(gradients(model.apply), gradients(by_hand))


def test_an_error_names_the_block_that_it_is_in():
    model = jc.serial(*blocks(5))
    params, state = model.init(KEY, X)
    params["serial_2"]["residual_0"]["body"]["dense_0"]["bias"] = jnp.ones(9)
    with pytest.raises(jc.LayerError, match="serial_2/residual_0/body/dense_0"):
        jax.eval_shape(model.apply, params, state, X, jc.eval_mode())


def test_they_can_be_evaluated_inside_a_modules_loop():
    def forward(m, x):
        return jax.lax.fori_loop(0, 2, lambda _, x: m.body(x, mode=jc.eval_mode()), x)

    model = jc.module(forward, body=jc.serial(*blocks(4)))
    y, _ = jax.eval_shape(model.apply, *model.init(KEY, X), X, jc.eval_mode())
    assert y.shape == X.shape
