import jax
import numpy as np
import pytest

import jaxcnn as jc
from jaxcnn.core import container
from jaxcnn.layers.base import lecun_uniform
from tests.compiles import counting_compiles
from tests.helpers import KEY, assert_close, assert_same


@pytest.mark.parametrize("shape", [(7, 3), (2**19 + 1, 1)])
def test_weights_are_those_of_jaxs_initialiser_compiled_or_not(shape):
    drawn = lecun_uniform(KEY, shape, "float32")
    assert_same(jax.jit(lambda key: lecun_uniform(key, shape, "float32"))(KEY), drawn)
    assert_close(drawn, jax.nn.initializers.lecun_uniform()(KEY, shape), 1e-6)


def test_kernels_of_new_shapes_compile_no_new_draw():
    lecun_uniform(KEY, (5, 5), "float32")
    with counting_compiles() as compiles:
        for width in (11, 13, 17):
            lecun_uniform(KEY, (3, 3, width, 19), "float32")
    assert not compiles


def test_a_repeated_block_is_traced_once_for_each_input(monkeypatch):
    traced, output_shape = [], container.output_shape

    def counted(layer, *arguments):
        traced.append(layer.kind)
        return output_shape(layer, *arguments)

    monkeypatch.setattr(container, "output_shape", counted)
    blocks = (jc.serial(jc.dense(4), jc.relu()) for _ in range(6))
    params, _ = jc.serial(*blocks).init(KEY, (1, 3))
    assert sorted(traced) == ["dense", "dense", "relu", "serial", "serial"]
    kernels = [block["dense_0"]["kernel"] for block in params.values()]
    assert [len(kernel) for kernel in kernels] == [3, 4, 4, 4, 4, 4]
    assert len(np.unique([kernel[0, 0] for kernel in kernels])) == 6


def test_equal_layers_follow_the_shape_of_their_own_input():
    model = jc.serial(jc.max_pool(2), jc.max_pool(2), jc.flatten(), jc.dense(1))
    assert model.init(KEY, (1, 8, 8, 1))[0]["dense_0"]["kernel"].shape == (4, 1)


def test_layers_without_a_fingerprint_are_told_apart():
    same, doubled = jc.layer(lambda p, x: x), jc.layer(lambda p, x: x.repeat(2, -1))
    assert jc.serial(same, doubled, jc.dense(1)).init(KEY, (1, 3))[0]["dense_0"]["kernel"].size == 6
