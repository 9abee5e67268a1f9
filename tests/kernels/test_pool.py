import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxcnn as jc
from jaxcnn.kernels.block import Block
from jaxcnn.kernels.pool import Pool
from jaxcnn.kernels.reductions import first_max
from jaxcnn.kernels.stream.prologue import Prologue
from jaxcnn.kernels.window import Window
from tests.helpers import line, normal, run
from tests.kernels.cases import check, described, every_width, needs_kernels, pools, prologues

pytestmark = needs_kernels


@every_width
@settings(max_examples=12)
@given(pool=pools(), channels=st.sampled_from([1, 5, 16, 43, 300]), batch=st.sampled_from([1, 3]))
@example(
    pool=Pool(Window((39, 40), (19, 19), (9, 9), (1, 1), ((0, 0),) * 2), "max"), channels=5, batch=1
)
@example(pool=Pool(Window((1500,), (140,), (5,), (1,), ((9, 0),)), "mean"), channels=5, batch=1)
def test_values_and_gradients(lanes, registers, pool, channels, batch):
    shape = (batch, *pool.window.input_size, channels)
    with described(lanes, registers):
        # Whole numbers give many ties.
        check(Block(Prologue(), pool), shape, x=np.round(normal(*shape)))


@settings(max_examples=10)
@given(pools(), prologues(activations=("tanh",)), st.sampled_from([jnp.float32, jnp.bfloat16]))
def test_prologues_and_dtypes(pool, prologue, dtype):
    check(Block(prologue, pool), (2, *pool.window.input_size, 19), dtype)


def test_first_max_gives_a_tie_to_the_first():
    x = jnp.array([[[1.0, 5], [3, 5], [3, 0]]])
    assert jax.grad(lambda x: first_max(x).sum())(x).tolist() == [[[0, 1], [1, 0], [0, 0]]]


@pytest.mark.parametrize("values", [(1, np.nan), (np.nan, 1)])
def test_max_pool_keeps_nan(values):
    assert np.isnan(run(jc.max_pool((2,)), line(*values))).all()


def test_max_pool_takes_integers():
    assert run(jc.max_pool((2,)), np.array([[[-3], [-2]]])).item() == -2


def test_an_adaptive_pool_s_program_does_not_grow_with_its_cells():
    def size(cells):
        pool, x = jc.adaptive_avg_pool((cells,)), normal(1, 2500, 2)
        return len(jax.make_jaxpr(lambda x: run(pool, x))(x).eqns)

    assert size(999) == size(9)
