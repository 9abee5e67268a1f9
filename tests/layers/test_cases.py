"""Values worked out by hand, where libraries are known to differ or go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcnn as jc
from tests.helpers import KEY, assert_close, line, normal, run

TRAIN = jc.train_mode(KEY)


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        ([1, 2, 3, 4], {"stride": 2}, [6, 7]),
        ([1, 2, 3, 4], {"stride": 2, "padding": 1}, [3, 9]),
        ([1, 2, 3, 4], {"padding": "valid"}, [6, 9]),
        ([1, 2, 3, 4], {"padding": "causal"}, [1, 3, 6, 9]),
        ([1, 2, 3, 4], {"padding": "causal", "dilation": 2}, [1, 2, 4, 6]),
        ([1, 2, 3], {"padding": [(0, 2)]}, [6, 5, 3]),
        ([1, 2, 3], {"padding_mode": "circular"}, [6, 6, 6]),
        ([1, 2, 3], {"padding_mode": "reflect"}, [5, 6, 7]),
        ([1, 2, 3], {"padding_mode": "replicate"}, [4, 6, 8]),
    ],
)
def test_convolution_padding(x, options, expected):
    assert (
        run(jc.conv(1, (3,), **options), line(*x), kernel=np.ones((3, 1, 1))).ravel().tolist()
        == expected
    )


def test_convolution_does_not_flip_and_adds_its_bias():
    y = run(
        jc.conv(1, (2,), padding="valid"),
        line(1, 2, 3),
        kernel=line(1, 10)[0, ..., None],
        bias=np.ones(1),
    )
    assert y.ravel().tolist() == [22, 33]


def test_transposed_convolution():
    layer = jc.conv_transpose(1, (3,), stride=2, padding="valid")
    assert run(layer, line(1, 2), kernel=line(1, 2, 3)[0, ..., None]).ravel().tolist() == [
        1,
        2,
        5,
        4,
        6,
    ]


@pytest.mark.parametrize(
    ("options", "extra", "length"),
    [
        ({"stride": 2}, 0, 8),
        ({"stride": 4}, 0, 8),
        ({"stride": 2, "padding": 1}, 1, 8),
        ({"stride": 3, "padding": "valid", "dilation": 2}, 2, 10),
        ({"groups": 2}, 0, 5),
    ],
)
def test_transposed_convolution_is_the_adjoint(options, extra, length):
    groups = options.get("groups", 1)
    x, kernel = normal(2, length, length, 4), normal(3, 3, 4 // groups, 6)
    image = run(jc.conv(6, 3, **options), x, kernel=kernel)
    y = normal(*image.shape)
    swapped = np.concatenate([part.swapaxes(2, 3) for part in np.split(kernel, groups, 3)], 3)
    back = run(jc.conv_transpose(4, 3, output_padding=extra, **options), y, kernel=swapped)
    assert_close(np.vdot(x, back), np.vdot(image, y), 1e-4)


@pytest.mark.parametrize(
    ("layer", "x", "expected"),
    [
        (jc.max_pool((2,)), [1, 2, 3, 4], [2, 4]),
        (jc.max_pool((2,)), [1, 2, 3, 4, 5], [2, 4]),
        (jc.max_pool((2,), ceil_mode=True), [1, 2, 3, 4, 5], [2, 4, 5]),
        (jc.max_pool((4,), padding=2, ceil_mode=True), range(9), [1, 5, 8]),
        (jc.max_pool((3,), stride=1, padding="same"), [-3, -2, -5], [-2, -2, -2]),
        (jc.avg_pool((2,), stride=1, padding="same"), [1, 2], [1.5, 2]),
        (jc.avg_pool((2,), stride=1, padding="same", count_padding=True), [1, 2], [1.5, 1]),
        (
            jc.avg_pool((3,), stride=2, padding=1, ceil_mode=True, count_padding=True),
            [3, 3, 3, 6],
            [2, 4, 3],
        ),
        (jc.adaptive_avg_pool((3,)), [1, 2, 3, 4, 5], [1.5, 3, 4.5]),
        (jc.adaptive_avg_pool((2,)), [1, 2, 3, 4], [1.5, 3.5]),
        (jc.adaptive_avg_pool((3,)), [1, 2], [1, 1.5, 2]),
        (jc.global_avg_pool(), [1, 2, 6], [3]),
        (jc.global_max_pool(), [1, 7, 6], [7]),
        (jc.upsample((2,)), [1, 2], [1, 1, 2, 2]),
        (jc.upsample((3,), "linear"), [0, 3], [0, 0, 1, 2, 3, 3]),
        (jc.pad([(1, 2)], "reflect"), [1, 2, 3], [2, 1, 2, 3, 2, 1]),
        (jc.threshold_relu(2.0), [1, 2, 3], [0, 2, 3]),
        (jc.threshold_relu(), [0.11, 0.21, 0.23, 0.33], [0, 0, 0.23, 0.33]),
        (jc.rescale(2.0, 1.0), [1, 2], [3, 5]),
        (jc.normalize(1.0, [2.0]), [1, 5], [0, 2]),
        (jc.prelu(0.5), [-2, 2], [-1, 2]),
        (jc.layer_scale(0.5), [-2, 2], [-1, 1]),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_values(layer, x, expected):
    assert_close(run(layer, line(*x)).ravel(), np.array(expected))


def test_threshold_relu_cuts_each_map_at_its_own_midpoint():
    x = np.concatenate([line(1, 2, 4), line(10, 30, 40)], -1)
    y = run(jc.threshold_relu(), np.concatenate([x, 100 * x]))
    assert (y > 0).transpose(0, 2, 1).tolist() == [[[False, False, True], [False, True, True]]] * 2


@pytest.mark.parametrize("layer", [jc.max_pool((3,)), jc.global_max_pool()])
def test_a_tie_gives_its_gradient_to_the_first(layer):
    assert jax.grad(lambda x: run(layer, x).sum())(line(0.6, 0.6, 0.3)).ravel().tolist() == [
        1,
        0,
        0,
    ]


@pytest.mark.parametrize(
    "name",
    [
        "relu",
        "relu6",
        "leaky_relu",
        "elu",
        "gelu",
        "silu",
        "hard_silu",
        "sigmoid",
        "hard_sigmoid",
        "tanh",
        "softmax",
        "log_softmax",
    ],
)
def test_activations_match_jax(name):
    x, options = 4 * normal(3, 50), {"approximate": False} if name == "gelu" else {}
    got = jax.jvp(lambda x: run(getattr(jc, name)(), x), (x,), (x,))
    assert_close(got, jax.jvp(lambda x: getattr(jax.nn, name)(x, **options), (x,), (x,)), 1e-6)


def test_batch_norm_step():
    init, apply = jc.batch_norm()
    x = np.array([[1], [3]], np.float32)
    y, state = apply(*init(KEY, x), x, TRAIN)
    assert_close(
        (y.ravel(), state), (np.array([-1, 1]), {"mean": np.array([0.2]), "var": np.array([1.1])})
    )


@pytest.mark.parametrize("layer", [jc.batch_norm(), jc.group_norm(1)])
def test_a_large_mean_costs_no_precision(layer):
    assert_close(run(layer, line(10000, 10001), TRAIN).ravel(), np.array([-1, 1]), 1e-4)


def test_batch_norm_in_eval_mode_treats_samples_apart():
    x, layer = normal(5, 3), jc.batch_norm(epsilon=1.0)
    assert_close(run(jc.batch_norm(), x), x)
    params, state = (
        {"scale": np.full(3, 4.0), "bias": np.ones(3)},
        {"mean": np.ones(3), "var": np.full(3, 3.0)},
    )
    x[1:] = np.nan
    y, after = layer.apply(params, state, x, jc.eval_mode())
    assert_close((y[0], after), (2 * x[0] - 1, state))


def test_layer_and_group_norm_take_their_own_axes():
    x = normal(2, 5, 6) * np.arange(1, 7, dtype=np.float32)
    assert_close(run(jc.layer_norm(), x), jax.nn.standardize(x, -1))
    assert_close(
        run(jc.group_norm(2), x), jax.nn.standardize(x.reshape(2, 5, 2, 3), (1, 3)).reshape(x.shape)
    )


def test_dropout_drops_its_rate_and_scales_the_rest():
    x = np.ones((100, 1000), np.float32)
    y = run(jc.dropout(0.2), x, TRAIN)
    assert np.unique(y).tolist() == [0, 1.25]
    assert abs((y == 0).mean() - 0.2) < 0.005
    np.testing.assert_array_equal(run(jc.dropout(0.2), x), x)


@pytest.mark.parametrize(
    ("make", "constant"), [(jc.channel_dropout, (1, 2)), (jc.drop_path, (1, 2, 3))]
)
def test_coarse_dropout_drops_whole_maps_or_samples(make, constant):
    y = np.asarray(run(make(0.5), np.ones((40, 3, 3, 8), np.float32), TRAIN))
    assert tuple(axis for axis in range(4) if not np.ptp(y, axis).any()) == constant
    assert np.unique(y).tolist() == [0, 2]


@pytest.mark.parametrize("rate", [0.0, 1.0])
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit])
def test_dropout_at_its_limits(rate, transform):
    def total(x, rate):
        return run(jc.dropout(rate), x, TRAIN).sum()

    value, gradient = transform(jax.value_and_grad(total))(jnp.ones((2, 500)), rate)
    assert value == 1000 * (1 - rate)
    assert (gradient == 1 - rate).all()


def test_two_dropouts_in_two_steps_draw_four_masks():
    model, x = jc.parallel(jc.dropout(0.5), jc.dropout(0.5), merge=None), jnp.ones((1, 64))
    masks = [mask for step in range(2) for mask in run(model, x, TRAIN.fold(step))]
    assert len({mask.tobytes() for mask in masks}) == 4


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (jc.conv(1, 5, padding="valid"), (1, 4, 4, 1), "larger than its input"),
        (jc.max_pool(3), (1, 2, 2, 1), "larger than its input"),
        (jc.conv(1, 3), (1, 28, 28), r"height, width, channels.*x\[\.\.\., None\]"),
        (jc.max_pool((2,)), (1, 4, 4, 1), "length, channels"),
        (jc.conv(4, 3, groups=2), (1, 4, 4, 3), "3 input channels into 2 groups"),
        (jc.conv_transpose(1, 1, padding=2), (1, 2, 2, 1), "leave nothing"),
        (jc.batch_norm(), (1, 3), "more than one value per channel"),
        (jc.group_norm(2), (1, 4, 3), "3 channels into 2 groups"),
        (jc.global_avg_pool(), (2, 3), "spatial axes"),
        (jc.reshape((4, -1)), (2, 6), "cannot give that shape"),
        (jc.normalize([0, 0, 0], [1, 1, 1]), (2, 4, 4, 1), "per channel"),
        (jc.dense(2, jc.prelu()), (2, 3), "no activation with weights"),
        (jc.dense(2), (2, 0), "no values"),
        (jc.lstm(2), (2, 3), "time"),
        (jc.monarch_dense(8, 4), (2, 10), "A width of 12 works"),
        (jc.select("a"), (2, 3), "tuple or dict"),
        (jc.random_flip(), (2, 3), "height"),
        (jc.color_jitter(0.1), (2, 3, 3, 2), "1 or 3 channels"),
        (jc.dense(2, kernel_init=jax.nn.initializers.he_normal), (2, 3), "initialis"),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_input_that_does_not_fit_is_named(layer, shape, message):
    with pytest.raises(jc.LayerError, match=f"(?s)'it'.*{message}"):
        run(jc.serial(it=layer), np.ones(shape, np.float32), TRAIN)


@pytest.mark.parametrize("layer", [jc.dense(2), jc.conv(2, 1), jc.batch_norm(), jc.avg_pool(1)])
def test_integer_input_points_to_rescale(layer):
    with pytest.raises(jc.LayerError, match=r"uint8.*jc\.rescale"):
        run(layer, np.ones((2, 2, 2, 1), np.uint8))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("conv(0, 3)", "features must be an integer of at least 1"),
        ("conv(8.0, 3)", "features must be an integer"),
        ("conv(8, (3, 3, 3, 3))", "1, 2 or 3 axes"),
        ("conv(8, 3, stride=(1,))", "each of 2 axes"),
        ("conv(8, 3, padding='SAME')", "one of"),
        ("conv(8, 3, padding='causal')", "one of"),
        ("conv(8, 3, padding=-1)", "at least 0"),
        ("conv(8, (3,), padding=(1, 2))", r"\(\(1, 2\),\)"),
        ("conv(8, 3, padding_mode='wrap')", "circular"),
        ("conv(8, 3, groups=3)", "multiple of groups"),
        ("conv(8, 3, strides=2)", "strides"),
        ("conv(8, 3, use_bias='no')", "True or False"),
        ("conv_transpose(8, 3, output_padding=1)", "less than the stride"),
        ("max_pool(2, padding=2)", "less than the window"),
        ("dropout(1.5)", "at most 1"),
        ("dropout(float('nan'))", "finite"),
        ("dropout('0.5')", "finite number"),
        ("batch_norm(64)", "decay"),
        ("layer_norm(64)", "channels is inferred"),
        ("instance_norm(64)", "channels is inferred"),
        ("group_norm(8, 64)", "channels is inferred"),
        ("batch_norm(epsilon=0)", "above 0"),
        ("normalize(0, [1, 0])", "std"),
        ("dense(8, 'relu')", "such as jax.nn.relu, not the name 'relu'"),
        ("dense(8, jc.relu)", r"jc\.relu\(\)"),
        ("elementwise(jc.relu)", r"jc\.relu\(\)"),
        ("reshape((-1, -1))", "at most one"),
        ("monarch_dense(10, 4)", "12 works"),
        ("upsample(2, 'cubic')", "linear"),
        ("parallel(jc.relu(), merge='add')", "sum"),
    ],
)
def test_bad_settings_are_refused_at_once(code, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eval(f"jc.{code}")
