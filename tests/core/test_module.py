import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcnn as jc
from tests.helpers import KEY, assert_close, assert_same, normal, quickly, run

X = normal(4, 3)
TRAIN, EVAL = jc.train_mode(KEY), jc.eval_mode()
COUNTER = jc.Layer(
    lambda key, x: ({}, {"calls": jnp.zeros(())}),
    lambda params, state, x, mode: (x + state["calls"], {"calls": state["calls"] + 1}),
)


def chain(m, x):
    return m.b(m.a(x))


def twice(m, x):
    return m.a(x), m.a(x)


def scanned(m, x):
    return jax.lax.scan(lambda x, _: (m.a(x), None), x, length=3)[0]


def with_auxiliary_head(m, x):
    return (m.a(x), m.aux(x)) if m.mode.training else m.a(x)


def test_a_chain_is_serial_in_weights_draws_and_state():
    children = {"a": jc.serial(jc.dense(3), jc.dropout(0.5)), "b": COUNTER}
    module, serial = jc.module(chain, **children), jc.serial(**children)
    trees = serial.init(KEY, X)
    assert_same(module.init(KEY, X), trees)
    assert_same(module.apply(*trees, X, TRAIN), serial.apply(*trees, X, TRAIN))


def test_sizes_are_inferred_through_any_code_and_lists_are_numbered():
    def forward(m, inputs):
        x = jnp.concatenate([inputs["x"], jnp.sin(inputs["t"])[:, None]], -1)
        return [block(x) for block in m.blocks + m.none]

    model = jc.module(forward, blocks=[jc.dense(2), tuple(jc.dense(5))], none=[])
    params, _ = jax.eval_shape(lambda: model.init(KEY, {"x": (1, 3), "t": (1,)}))
    assert {name: p["kernel"].shape for name, p in params.items()} == {
        "blocks_0": (4, 2),
        "blocks_1": (4, 5),
    }


def test_a_child_called_twice_shares_weights_draws_anew_and_threads_state():
    assert_same(*run(jc.module(twice, a=jc.dense(3)), X))
    first, second = run(jc.module(twice, a=jc.dropout(0.5)), X, TRAIN)
    assert (first != second).any()
    model = jc.module(twice, a=COUNTER)
    assert_close(model.apply(*model.init(KEY, X), X, TRAIN), ((X, X + 1), {"a": {"calls": 2}}))


def test_forward_sees_only_arrays_and_its_children_still_fuse():
    def forward(m, x):
        y = m.block(x)
        assert isinstance(x, jax.Array)
        assert isinstance(y, jax.Array)
        return y

    def passes(model):
        trees = jax.eval_shape(model.init, KEY, np.ones((2, 4, 4, 3), np.float32))
        trace = jax.make_jaxpr(model.apply)(*trees, np.ones((2, 4, 4, 3), np.float32), EVAL)
        return [equation.primitive for equation in trace.eqns]

    block = jc.serial(jc.batch_norm(), jc.relu(), jc.conv(3, 3))
    inside = jc.serial(jc.conv(3, 1), jc.module(forward, block=block))
    assert passes(inside) == passes(jc.serial(jc.conv(3, 1), block))


def test_a_child_that_runs_only_in_training():
    # One sample is enough for init, though the batch norm could not train on it.
    model = jc.module(with_auxiliary_head, a=jc.dense(2), aux=jc.batch_norm())
    params, state = model.init(KEY, (1, 3))
    assert_same(model.apply(params, state, X, EVAL)[1], state)
    found = jc.summary(model, X)
    assert (found.total_params, found.total_flops) == (14, 48)
    assert "training only" in str(found)
    assert list(jc.activations(model, params, state, X)) == ["a"]
    with pytest.raises(jc.LayerError, match=r"\['aux'\].*did not run"):
        jc.activations(model, params, state, X, "aux")


def test_a_child_may_be_given_another_mode():
    model = jc.module(lambda m, x: m.a(x, mode=jc.eval_mode()), a=jc.dropout(0.5))
    assert_close(run(model, X, TRAIN), X)


def test_a_child_runs_inside_scan_and_its_flops_count_each_round():
    model = jc.module(scanned, a=jc.dense(3, use_bias=False))
    params, state = model.init(KEY, X)
    kernel = np.asarray(params["a"]["kernel"])
    assert_close(model.apply(params, state, X, TRAIN)[0], X @ kernel @ kernel @ kernel)
    assert jc.summary(model, X).total_flops == 3 * 72
    assert jc.activations(model, params, state, X) == {}
    with pytest.raises(jc.LayerError, match=r"'a'.*cannot be read"):
        jc.activations(model, params, state, X, "a")
    with pytest.raises(jc.LayerError, match=r"'a'.*cannot be read"):
        run(jc.features(model, "a"), X)


def test_inside_scan_no_update_is_lost_and_no_draw_repeated():
    with pytest.raises(jc.LayerError, match=r"'a'.*updates its state inside"):
        run(jc.module(scanned, a=COUNTER), X, TRAIN)
    with pytest.raises(jc.LayerError, match=r"'a'.*m\.a\(x, mode=m\.mode\.fold"):
        run(jc.module(scanned, a=jc.dropout(0.5)), X, TRAIN)

    def each_round(m, x):
        return jax.lax.map(lambda index: m.a(x, mode=m.mode.fold(index)), jnp.arange(2))

    first, second = run(jc.module(each_round, a=jc.dropout(0.5)), X, TRAIN)
    assert (first != second).any()


def test_surgery_keeps_paths_and_weights():
    inner = jc.module(chain, a=jc.dense(3), b=jc.dense(2))
    params, state = inner.init(KEY, X)
    model = jc.serial(net=jc.remat(jc.with_weights(inner, params, state)))
    model = jc.replace(model, "net/a", jc.frozen)
    trees = model.init(jax.random.key(1), X)
    assert_same(trees, ({"net": {"b": params["b"]}}, {"net": {"a": params["a"]}}))
    assert_same(jc.transfer(model, KEY, X, {"net": params}, {}), trees)
    assert_close(model.apply(*trees, X, EVAL)[0], run(inner, X))
    assert_same(model["net/b"].init(jax.random.key(2), X)[0], params["b"])


def test_each_init_gives_arrays_of_its_own():
    model = jc.module(chain, a=jc.with_weights(jc.prelu(), {"slope": np.ones(3)}, {}), b=jc.relu())
    model.init(KEY, X)[0]["a"]["slope"].delete()
    assert model.init(KEY, X)[0]["a"]["slope"].tolist() == [1, 1, 1]


def test_nesting_initialises_each_leaf_once():
    seen = []
    leaf = jc.layer(lambda params, x: x, lambda key, x: seen.append(x) or {"w": jnp.ones(())})
    nested = functools.reduce(lambda a, _: jc.module(chain, a=a, b=jc.tanh()), range(6), leaf)
    nested.init(KEY, X)
    assert len(seen) == 1


def test_a_forward_function_is_traced_anew_and_never_trusted():
    gain = [1.0]
    model = jc.module(lambda m, x: gain[0] * m.a(x), a=jc.identity())
    assert model.fingerprint is None
    assert_close(jc.predict(model, {}, {}, X), X)
    gain[0] = 2.0
    assert_close(jc.predict(model, {}, {}, X), 2 * X)


def test_it_trains():
    model = jc.module(lambda m, x: x + m.a(x), a=jc.dense(3))
    options = {"key": KEY, "epochs": 60, "batch_size": 4, "loss": optax.squared_error}
    assert jc.fit(model, optax.adam(0.1), (X, 3 * X), **options).history["loss"][-1] < 0.05


def test_it_prints_as_it_was_built():
    model = jc.module(chain, a=[jc.relu(), jc.tanh()], b=jc.dense(2))
    assert repr(model) == "module(chain, a=[relu(), tanh()], b=dense(2))"


@pytest.mark.parametrize(
    ("forward", "children", "error", "message"),
    [
        (twice, {"a": jc.relu(), "b": jc.relu()}, jc.LayerError, r"never calls \['b'\]"),
        (chain, {"a": jc.relu()}, AttributeError, "no child 'b'.*'a'"),
        (chain, {"a": jc.relu, "b": jc.relu()}, TypeError, r"Call it: jc\.relu\(\)"),
        (chain, {"a": jc.relu(), "b": jc.conv(2, 3)}, jc.LayerError, r"conv\(2, 3\) at 'b'"),
        (chain, {"mode": jc.relu()}, jc.LayerError, "'mode'.*taken"),
        (chain, {"a": [jc.relu()], "a_0": jc.relu()}, jc.LayerError, "'a_0'.*taken"),
        (lambda x: x, {}, TypeError, r"function of \(m, x\)"),
        (lambda m, x: m.a(x, x), {"a": jc.relu()}, jc.LayerError, "as a tuple"),
        (lambda m, x: None, {}, jc.LayerError, "must return arrays"),
        (lambda m, x: m.a, {"a": jc.relu()}, jc.LayerError, "must return arrays"),
        (lambda m, x: m.a(m.a(x)), {"a": jc.dense(2)}, jc.LayerError, r"'a'.*needs params"),
    ],
)
def test_mistakes_are_named(forward, children, error, message):
    with pytest.raises(error, match=message):
        jc.summary(jc.module(forward, **children), X)


def test_summary_follows_fields_between_children_and_counts_the_functions_own_flops():
    def forward(m, x):
        y = m.b(m.a(x))
        return m.c(jnp.flip(y, 1) @ jnp.ones((1, 5)))

    model = jc.module(forward, a=jc.conv(1, 3), b=jc.conv(1, 3), c=jc.conv(1, 1))
    found = jc.summary(jc.serial(jc.max_pool(2), net=model), (1, 8, 8, 1))
    rows = {row.path: row for row in found.rows}
    assert [rows[f"net/{name}"].receptive_field for name in "abc"] == [(6, 6), (10, 10), ()]
    assert rows["net"].flops == 2 * 16 * 5


@pytest.mark.parametrize("where", ["forward", "child"])
def test_attribution_finds_the_logits_before_a_softmax(where):
    def forward(m, x):
        return m.c(m.b(m.a(x).mean((1, 2))))

    children = {"a": jc.dense(3, jnp.tanh), "b": jc.dense(2)}
    logits = jc.module(forward, **children, c=jc.identity())
    squashed = {
        "forward": jc.module(lambda m, x: jax.nn.softmax(forward(m, x)), **logits.children),
        "child": jc.module(forward, **children, c=jc.softmax()),
    }[where]

    def maps(model, x):
        trees = model.init(KEY, x)
        return jc.saliency(model, *trees, x), jc.grad_cam(model, *trees, x, normalize=False)

    got, expected = quickly(lambda x: (maps(squashed, x), maps(logits, x)), normal(2, 3, 3, 2))
    assert expected[1].any()
    assert_close(got, expected)


def test_parallel_merges_with_a_function():
    model = jc.parallel(jc.rescale(2.0), jc.identity(), merge=lambda a, b: a - 3 * b)
    assert_close(run(jc.serial(jc.relu(), model, jc.identity()), X), -np.maximum(X, 0))
    assert model.fingerprint is None
    rows = jc.summary(jc.serial(model, jc.conv(1, 3)), (1, 4, 4, 1)).rows
    assert [row.receptive_field for row in rows] == [(1, 1), (1, 1), ()]
