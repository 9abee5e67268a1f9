import jax
import numpy as np
import pytest

import jaxcnn as jc
from jaxcnn.core.paths import flatten_paths
from tests.helpers import KEY, assert_close, assert_same, normal, quickly, run

X = normal(4, 3)
BLOCK = jc.residual(
    jc.serial(first=jc.dense(3), drop=jc.dropout(0.5), second=jc.dense(3)), jc.dense(3)
)
MODEL = jc.serial(body=jc.serial(stem=jc.dense(3), block=BLOCK, top=jc.tanh()), head=jc.dense(2))
PATHS = ["body/stem", "body/block/body/drop"]


def test_indexing():
    assert MODEL["body/block"] is MODEL["body"]["block"] is jc.frozen(MODEL)["body/block"] is BLOCK
    assert "body/block/shortcut" in MODEL
    assert "block" not in MODEL
    with pytest.raises(jc.LayerError, match=r"no layer at 'body/blok'. Try \['body/block'"):
        MODEL["body/blok"]
    with pytest.raises(TypeError, match="by path"):
        MODEL[0]


@pytest.mark.parametrize("wrap", [lambda layer: layer, jc.remat, jc.frozen])
def test_features_keep_weights_and_draws_and_drop_what_follows(wrap):
    model, mode = jc.replace(MODEL, "body", wrap), jc.train_mode(KEY)
    backbone = jc.features(model, PATHS)

    def both(x):
        trees = backbone.init(KEY, x)
        expected = jc.activations(model, *model.init(KEY, x), x, PATHS, mode)
        return trees, backbone.apply(*trees, x, mode)[0], expected

    (params, state), got, expected = quickly(both, X)
    assert_close(got, expected)
    layers = {path.rpartition("/")[0] for path in flatten_paths(params | state)}
    assert layers == {"body/stem", "body/block/body/first"}


def test_a_layer_that_is_asked_for_stays_whole():
    found = jc.summary(jc.features(MODEL, ["body/block/body/first", "body/block"]), X)
    assert found.total_params == 4 * 12


def test_a_backbone_can_be_cut_again_changed_and_inspected():
    params, state = MODEL.init(KEY, X)
    backbone = jc.features(jc.with_weights(MODEL, params, state), [*PATHS, "body"])
    again = jc.features(jc.serial(net=jc.replace(backbone, "body/stem", jc.frozen)), "net/body/top")
    trees = again.init(jax.random.key(1), X)
    assert_same(trees[1], {"net": {"body": {"stem": params["body"]["stem"]}}})
    expected = jc.activations(MODEL, params, state, X, "body")
    assert_close(again.apply(*trees, X, jc.eval_mode())[0], {"net/body/top": expected})
    assert_close(jc.activations(again, *trees, X, "net/body"), expected)


def test_state_is_updated_and_repeated_layers_give_tuples():
    backbone = jc.features(jc.shared(jc.remat(jc.serial(norm=jc.batch_norm(0.5)))), "norm")
    found, state = quickly(
        lambda x: backbone.apply(*backbone.init(KEY, x), x, jc.train_mode()), (X, -X)
    )
    assert_close(found["norm"][0], -found["norm"][1])
    assert_close(state["norm"]["mean"], -X.mean(0) / 4)


def test_features_of_a_module():
    model = jc.module(lambda m, x: m.b(m.a(x) + 1), a=jc.rescale(2.0), b=jc.relu())
    assert_close(
        run(jc.features(model, ["a", "b"]), X), {"a": 2 * X, "b": np.maximum(2 * X + 1, 0)}
    )


def test_each_output_has_its_own_receptive_field():
    backbone = jc.features(jc.serial(a=jc.conv(1, 3), b=jc.conv(1, 5)), ["a", "b"])
    model = jc.serial(backbone, jc.select("a"), jc.conv(1, 3))
    assert jc.summary(model, (1, 9, 9, 1)).rows[-1].receptive_field == (5, 5)


def test_the_fingerprint_depends_on_the_paths():
    first, same, other = (jc.features(MODEL, [path, "head"]) for path in ("body", "body", PATHS[0]))
    assert first.fingerprint == same.fingerprint != other.fingerprint


@pytest.mark.parametrize(("paths", "message"), [([], "at least one"), (["stem"], "'body/stem'")])
def test_bad_paths(paths, message):
    with pytest.raises(jc.LayerError, match=message):
        jc.features(MODEL, paths)
