import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxcnn as jc
from tests.helpers import KEY, ROOT, assert_close, assert_same, blobs, python, small_model

X = blobs(5)[0]


@pytest.fixture
def saved(tmp_path):
    path, weights = tmp_path / "new folder" / "model.safetensors", small_model().init(KEY, X)
    jc.save(path, *weights)
    return path, weights


def test_weights_come_back_under_their_paths(saved):
    path, weights = saved
    for arguments in ((), (small_model(),), (small_model(), X)):
        assert_same(jc.load(path, *arguments), weights)
    assert {"params/conv_0/kernel", "state/batch_norm_0/var"} < set(
        safetensors.numpy.load_file(path)
    )


def test_views_scalars_and_half_precision_survive(tmp_path):
    tree = {
        "view": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        "n": jnp.int32(3),
        "half": jnp.ones(2, jnp.bfloat16),
    }
    jc.save(tmp_path / "a", tree, {})
    assert_same(jc.load(tmp_path / "a"), (tree, {}))


@pytest.mark.parametrize("tree", [{"a/b": X}, {"a": [X]}, {"a": 1.0}, {1: X}, X])
def test_what_would_not_come_back_is_refused(tree, saved):
    with pytest.raises((TypeError, ValueError), match="params"):
        jc.save(saved[0], tree, {})
    assert_same(jc.load(saved[0]), saved[1])


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (small_model(width=5), None, "conv_0/bias has shape"),
        (small_model(classes=4), None, "head/bias has shape"),
        (small_model(), (1, 8, 8, 1), "head/kernel has shape"),
        (jc.serial(**small_model().children, more=jc.dense(2)), None, "more/bias is missing"),
        (jc.replace(small_model(), "head", lambda _: jc.relu()), None, "head/bias is left over"),
        (jc.replace(small_model(), "head", jc.frozen), None, "state/head/bias is missing"),
    ],
    ids=range(6),
)
def test_the_file_is_checked_against_the_model(saved, model, x, message):
    with pytest.raises(ValueError, match=message):
        jc.load(saved[0], model, x)


def test_each_kind_of_bad_file_is_named(saved):
    path, whole = saved[0], saved[0].read_bytes()
    files = {
        "cut off": [whole[:-1], whole[:40], b""],
        "not a jaxcnn file": [safetensors.numpy.save({"w": X}), b"PK\x03\x04 a zip file"],
        "newer format version 3": [
            safetensors.numpy.save({}, {"jaxcnn": json.dumps({"version": 3})})
        ],
    }
    for message, contents in files.items():
        for content in contents:
            path.write_bytes(content)
            with pytest.raises(ValueError, match=message):
                jc.load(path)


def test_version_1_weights_open():
    params, state = jc.load(ROOT / "tests/fixtures/version-1/weights.safetensors", small_model(), X)
    assert_close((params, state), small_model().init(KEY, X), 1e-6)


def test_trees_pass_through_orbax(saved, tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    tree = dict(zip(("params", "state"), saved[1], strict=True))
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", tree)
        checkpointer.wait_until_finished()
        assert_same(
            checkpointer.restore(tmp_path / "orbax", jax.tree.map(jnp.zeros_like, tree)), tree
        )


def test_an_export_runs_without_jaxcnn_at_any_batch_size(saved, tmp_path):
    jc.export(tmp_path / "model.jax", small_model(), *saved[1], X[:1])
    np.save(tmp_path / "x.npy", X)
    script = (
        "import sys; sys.modules['jaxcnn'] = None; import jax, numpy as np\n"
        "model = jax.export.deserialize(bytearray(open('model.jax', 'rb').read()))\n"
        "print(model.call(np.load('x.npy')).tolist())"
    )
    assert_close(
        np.array(json.loads(python("-c", script, cwd=tmp_path))),
        jc.predict(small_model(), *saved[1], X),
    )


def test_an_initialiser_that_takes_only_some_shapes(tmp_path):
    model = jc.conv(4, 3, kernel_init=jax.nn.initializers.delta_orthogonal())
    jc.save(tmp_path / "a", *model.init(KEY, (1, 4, 4, 2)))
    assert jc.load(tmp_path / "a", model)[0]["kernel"].shape == (3, 3, 2, 4)
