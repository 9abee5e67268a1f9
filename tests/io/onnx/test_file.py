"""What an ONNX file looks like from outside, and what is refused."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import jaxcnn as jc
from tests.helpers import assert_close, blobs, normal, python, small_model
from tests.io.onnx.common import Exported, weights_for

IMAGES = normal(2, 4, 4, 3)


def test_it_runs_without_jax_and_names_its_classes(tmp_path):
    model, (x, _), classes = small_model(), blobs(5), ["chat", "犬", 'a "b", c']
    weights = weights_for(model, x)
    jc.export(tmp_path / "model.ONNX", model, *weights, x[:1], classes=np.array(classes))
    np.save(tmp_path / "x.npy", x)
    script = (
        "import sys; sys.modules['jax'] = None; import json, numpy as np, onnxruntime\n"
        "model = onnxruntime.InferenceSession('model.ONNX')\n"
        "logits, = model.run(['output'], {'input': np.load('x.npy')})\n"
        "names = json.loads(model.get_modelmeta().custom_metadata_map['classes'])\n"
        "print(json.dumps([logits.tolist(), names]))"
    )
    logits, names = json.loads(python("-c", script, cwd=tmp_path))
    assert names == classes
    assert_close(np.array(logits), jc.predict(model, *weights, x), 1e-4)


def test_the_graph_is_the_one_that_a_person_would_write():
    model = jc.serial(
        *(jc.conv(4, 3), jc.batch_norm(), jc.relu6(), jc.max_pool(2), jc.batch_norm()),
        jc.residual(jc.serial(jc.depthwise_conv(3), jc.hard_silu(), jc.squeeze_excite(2))),
        *(jc.upsample(2), jc.conv_transpose(2, 2), jc.prelu(), jc.avg_pool(2), jc.instance_norm()),
        *(jc.leaky_relu(), jc.global_avg_pool(), jc.layer_norm(), jc.gelu()),
        head=jc.serial(jc.dense(3), jc.layer_scale(), jc.softmax()),
    )
    exported = Exported(model, IMAGES[:1]).check(IMAGES)
    expected = (
        "Transpose Conv Clip MaxPool BatchNormalization "
        "Conv HardSwish GlobalAveragePool Conv Relu Conv Sigmoid Mul Add "
        "Resize ConvTranspose PRelu AveragePool InstanceNormalization "
        "LeakyRelu GlobalAveragePool Squeeze LayerNormalization Gelu Gemm Softmax"
    )
    assert " ".join(exported.operators) == expected
    names = {weight.name for weight in exported.graph.initializer}
    assert names >= {"conv_0/kernel", "conv_0/bias", "batch_norm_1/var", "head/dense_0/kernel"}


def test_only_what_is_safe_folds_into_weights():
    def forward(m, x):
        y, mask = m.conv(x), np.float32([0, -np.inf, 0]).reshape(1, 1, 1, 3)
        by_row = np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1)
        return y, y * 2, 1 - m.conv(x), m.conv(x) * by_row, jnp.exp(m.conv(x) + mask), m.conv(x) / 3

    Exported(jc.module(forward, conv=jc.conv(3, 1)), IMAGES).check(IMAGES)


def test_zeros_that_are_padded_can_win_a_maximum():
    model = jc.serial(jc.conv(3, 1), jc.rescale(1, -9), jc.pad(1), jc.max_pool(3))
    Exported(model, IMAGES).check(IMAGES)


def test_a_token_outside_the_table_gives_nan():
    tokens = np.int32([-1, 0, 2, 3])
    (rows,) = Exported(jc.embedding(3, 1), tokens)(tokens)
    assert np.isnan(rows).ravel().tolist() == [True, False, False, True]


def test_trees_of_inputs_and_outputs():
    def forward(x):
        return {"image": x["image"] * x["gain"], "pair": (x["image"], x["rows"][0].sum(0))}

    def inputs(batch, rows):
        gain = np.array(2, np.float32)
        return {"image": normal(batch, 2), "gain": gain, "rows": [normal(rows, 2), None]}

    exported = Exported(jc.elementwise(forward), inputs(1, 3)).check(inputs(4, 2))
    assert [given.name for given in exported.graph.input] == ["gain", "image", "rows_0"]
    assert [given.name for given in exported.graph.output] == ["image_1", "pair_0", "pair_1"]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_becomes_float32(dtype):
    layers = jc.conv(4, 3), jc.batch_norm(), jc.gelu(), jc.attention(2), jc.global_avg_pool()
    x = IMAGES.astype(np.float16)
    half, full = (Exported(jc.serial(jc.cast(to), *layers), x) for to in (dtype, jnp.float32))
    assert_close(half(x), full.ours(x), 1e-4)


def test_float64_becomes_float32():
    with jax.enable_x64(True):
        x = IMAGES.astype(np.float64)
        exported = Exported(jc.conv(2, 3), x)
        assert_close(exported(x), exported.ours(x), 1e-4)


def refused(tmp_path, model, error, message, x=IMAGES, weights=None, **options):
    path = tmp_path / "model.onnx"
    path.write_text("earlier")
    with pytest.raises(error, match=message):
        jc.export(path, model, *(weights or weights_for(model, x)), x, **options)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("fn", "operation"),
    [
        (jax.scipy.special.digamma, "'digamma'"),
        (lambda x: abs(jnp.fft.rfft(x)), "'fft'"),
        (lambda x: x.cumprod(0), "'cumprod' with an axis of any size"),
        (lambda x: x.at[:, 0].apply(jnp.sin), "'scatter' with a function to apply"),
        (lambda x: jax.lax.map(jax.scipy.special.digamma, x), "'digamma'"),
    ],
)
def test_an_unknown_operation_is_named_with_its_layer(tmp_path, fn, operation):
    inner = jc.module(lambda m, x: jax.vmap(m.odd)(x[None])[0], odd=jc.serial(jc.relu()))
    model = jc.serial(jc.conv(2, 1), inner, body=jc.remat(jc.serial(odd=jc.elementwise(fn))))
    refused(tmp_path, model, jc.LayerError, f"elementwise at 'body/odd': .* {operation}")


def test_a_path_through_vmap(tmp_path):
    odd = jc.serial(jc.elementwise(jax.scipy.special.digamma))
    model = jc.module(lambda m, x: jax.vmap(m.odd)(x), odd=odd)
    refused(tmp_path, model, jc.LayerError, "at 'odd/elementwise_0'")


def test_a_layer_that_needs_the_batch_size(tmp_path):
    model = jc.elementwise(lambda x: x.reshape(len(x), -1))
    refused(tmp_path, model, TypeError, r"Write x.shape\[0\] for len")


def test_wrong_classes(tmp_path):
    refused(tmp_path, jc.dense(3), ValueError, "2 names, but .* 3", classes=["a", "b"])
    for classes in "abc", {"a", "b", "c"}, {"a": 0, "b": 1, "c": 2}, 3:
        refused(tmp_path, jc.dense(3), TypeError, "must list a name", classes=classes)
    with pytest.raises(ValueError, match=r"ends in \.onnx"):
        jc.export(tmp_path / "model.jax", jc.relu(), {}, {}, IMAGES, classes=["a"])


def test_one_logit_may_have_two_classes(tmp_path):
    model = jc.dense(1)
    jc.export(tmp_path / "a.onnx", model, *weights_for(model, (1, 2)), (1, 2), classes=range(2))
    assert onnx.load(tmp_path / "a.onnx").metadata_props[0].value == '["0", "1"]'


def test_weights_of_two_gigabytes_are_refused(tmp_path):
    weights = {"kernel": np.broadcast_to(np.float32(1), (2**15, 2**14))}, {}
    model = jc.dense(2**14, use_bias=False)
    refused(tmp_path, model, ValueError, "less than 2 GiB", (1, 2**15), weights)
