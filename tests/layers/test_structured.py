import jax
import numpy as np
import pytest
from scipy.linalg import block_diag

import jaxcnn as jc
from tests.helpers import KEY, assert_close, jiggled, normal, run


def low_rank(p):
    return p["low_rank_in"] @ p["low_rank_out"]


def monarch(p):
    blocks, _, middle = p["monarch_in"].shape
    dealt = np.concatenate([np.arange(block, blocks * middle, blocks) for block in range(blocks)])
    return block_diag(*p["monarch_in"])[:, dealt] @ block_diag(*p["monarch_out"])


def btt(p):
    full = np.einsum("jias,ajsb->jiab", p["btt_in"], p["btt_out"])
    return full.reshape(full.shape[0] * full.shape[1], -1)


@pytest.mark.parametrize("inputs", [12, 36])
@pytest.mark.parametrize(
    ("layer", "matrix"),
    [
        (jc.low_rank_dense(20, 3), low_rank),
        (jc.monarch_dense(18, 3), monarch),
        (jc.btt_dense(20, 2), btt),
        (jc.btt_dense(7), btt),
    ],
)
def test_each_equals_its_full_matrix(layer, matrix, inputs):
    x = normal(2, 3, inputs)
    params = jiggled(layer.init(KEY, x)[0])
    assert (matrix(params) != 0).all()
    assert_close(run(layer, x, **params), x @ matrix(params) + params["bias"])


def test_btt_has_the_papers_size_scale_and_rates():
    params, _ = jc.btt_dense(1024, use_bias=False).init(KEY, (1, 1024))
    assert sum(leaf.size for leaf in params.values()) == 65_536
    assert [float(leaf.std()) for leaf in params.values()] == pytest.approx([0.1768] * 2, rel=0.02)


def test_rates_are_multiplied_factor_by_factor():
    layers = jc.btt_dense(1024), jc.monarch_dense(1024, 8), jc.low_rank_dense(64, 4), jc.dense(2)
    params, _ = jax.eval_shape(lambda: jc.serial(*layers).init(KEY, (1, 1024)))
    ones, scale = jax.tree.map(lambda leaf: np.ones(leaf.shape), params), jc.scale_by_structure()
    assert jax.tree.map(np.max, scale.update(ones, scale.init(ones))[0]) == {
        "btt_dense_0": {"btt_in": 16, "btt_out": 16, "bias": 1},
        "monarch_dense_0": {"monarch_in": 4, "monarch_out": 4, "bias": 1},
        "low_rank_dense_0": {"low_rank_in": 0.5, "low_rank_out": 128, "bias": 1},
        "dense_0": {"kernel": 1, "bias": 1},
    }
