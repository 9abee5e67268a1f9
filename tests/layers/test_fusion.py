"""Random runs of the layers that fuse, against the same layers apart and in float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, PartitionSpec

import jaxcnn as jc
from jaxcnn.core.layer import amend
from jaxcnn.core.paths import rewrite
from tests.helpers import KEY, assert_close, normal, quickly
from tests.kernels.cases import needs_kernels
from tests.kernels.launches import launches_of

SMOOTH = jc.gelu, lambda: jc.gelu(approximate=True), jc.silu, jc.sigmoid, jc.tanh
KINKED = jc.relu, jc.relu, jc.relu, jc.relu6, jc.hard_silu, jc.hard_sigmoid


class RandomModel:
    """Called with the value for its float settings, it builds the same model every time."""

    def __init__(self, seed, smooth=False):
        self.seed, self.smooth = seed, smooth
        self.rank, self.width = (2, 1, 2, 3, 2)[seed % 5], (6, 18)[seed % 2]
        self.shape = (4, *(7, 5, 4)[: self.rank], self.width)

    def __call__(self, value=0.3):
        self.rng, self.value = np.random.default_rng(self.seed), value
        first = self.nested(self.convolution(), self.norm(), self.activation())
        return jc.serial(first, self.branched(), *self.run(), self.pool(), *self.run())

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def size(self, *options):
        return (self.pick(*options),) * self.rank

    def convolution(self):
        return self.pick(
            jc.conv(self.width, self.size(1, 3), use_bias=self.pick(True, False)),
            jc.conv(self.width, self.size(2, 3), groups=2, dilation=self.pick(1, 2)),
            jc.conv(self.width, self.size(3), padding_mode="replicate"),
            jc.conv_transpose(self.width, self.size(2)),
            jc.depthwise_conv(self.size(3)),
        )

    def norm(self):
        batch_norm = jc.batch_norm(self.value, self.value, use_bias=self.pick(True, False))
        others = jc.layer_norm(self.value), jc.group_norm(self.pick(1, 3), self.value)
        return self.pick(batch_norm, batch_norm, *others)

    def activation(self):
        kinked = [make() for make in KINKED]
        kinked += [make(self.value) for make in (jc.leaky_relu, jc.elu, jc.threshold_relu)]
        return self.pick(*(make() for make in SMOOTH), *([] if self.smooth else kinked))

    def dropout(self):
        return self.pick(jc.dropout, jc.dropout, jc.channel_dropout)(self.value)

    def pool(self):
        size, stride = self.size(2, 3), self.pick(1, 2)
        mean, largest = (p(size, stride=stride, padding="same") for p in (jc.avg_pool, jc.max_pool))
        strided = jc.conv(self.width, size, stride=2)
        return self.pick(mean, strided, *([] if self.smooth else [largest] * 2))

    def run(self):
        """Layers that keep the shape: mostly in the usual order, and sometimes in any."""
        makers = [self.convolution, self.norm, self.activation, self.dropout]
        makers = self.pick(makers, makers[1:] + makers[:1], list(self.rng.permutation(makers)))
        return [make() for make in makers if self.rng.random() < 0.6]

    def nested(self, *layers):
        cut = self.rng.integers(len(layers) + 1)
        wrap = self.pick(jc.serial, jc.serial, jc.serial, jc.remat, jc.frozen)
        return jc.serial(*layers[:cut], wrap(jc.serial(*layers[cut:])))

    def branched(self):
        body, other = self.nested(*self.run()), jc.serial(*self.run())
        return self.pick(
            jc.residual(body),
            jc.residual(body, other),
            jc.parallel(body, other, jc.identity(), merge="sum"),
        )


def unfused(model):
    return rewrite(model, lambda _, layer: layer if layer.children else amend(layer, fuses=False))


def weights_for(model, shape):
    """Params around zero, and positive state."""
    params, state = jax.eval_shape(lambda: model.init(KEY, shape))
    seeds = itertools.count()

    def draw(leaf):
        return normal(*leaf.shape, seed=next(seeds)) / np.float32(leaf.size / leaf.shape[-1]) ** 0.5

    def draw_state(path, leaf):
        return 0.5 + abs(draw(leaf)) if path[-1].key == "var" else draw(leaf)

    return jax.tree.map(draw, params), jax.tree.map_with_path(draw_state, state)


def loss_of(apply):
    def loss(params, state, x, value=0.3):
        y, updated = apply(params, state, x, value)
        return jnp.sin(y.astype(jnp.result_type(float))).sum(), (y, updated)

    return loss


def gradient_of(apply, numbers=(0, 2)):
    return jax.grad(loss_of(apply), numbers, has_aux=True)


def twice(tree):
    return jax.tree.map(lambda leaf: jnp.stack([leaf, 0.8 * leaf]), tree)


def in_direction(fn, *arguments):
    return jax.jvp(fn, arguments, jax.tree.map(jnp.cos, arguments))


def grad(apply, *arguments):
    return gradient_of(apply)(*arguments)


def jvp(apply, *arguments):
    return in_direction(loss_of(apply), *arguments)


def hessian(apply, params, state, x):
    def along(steps):
        return loss_of(apply)(jax.tree.map(lambda a: a * steps[0], params), state, x * steps[1])[0]

    return jax.hessian(along)(jnp.ones(2, x.dtype))


def grad_of_grad(apply, params, state, x):
    return jax.grad(lambda p: jnp.square(gradient_of(apply, 2)(p, state, x)[0]).sum())(params)


def vmap_of_grad_over_inputs(apply, params, state, x):
    return jax.vmap(gradient_of(apply), (None, None, 2))(params, state, jnp.stack([x, -x], 2))


def vmap_of_grad_over_weights(apply, params, state, x):
    return jax.vmap(gradient_of(apply), (0, 0, None), axis_size=2)(*twice((params, state)), x)


def grad_of_nested_vmaps(apply, params, state, x):
    over_inputs = jax.vmap(apply, (None, None, 0, None))
    over_both = jax.vmap(over_inputs, (0, None, None, None), axis_size=2)
    return gradient_of(over_both)(twice(params), state, twice(x))


def traced_settings(apply, *arguments):
    return jax.vmap(lambda value: gradient_of(apply)(*arguments, value))(np.float32([0.25, 0.5]))


def grad_of_state_and_settings(apply, params, state, x):
    def total(*arguments):
        loss, (_, updated) = loss_of(apply)(*arguments)
        return loss + ravel_pytree(updated)[0].sum()

    return jax.grad(total, (0, 1, 2, 3))(params, state, x, jnp.asarray(0.25, x.dtype))


def grad_of_scan(apply, params, state, x):
    def steps(params, state, x, value):
        return jax.lax.scan(lambda old, x: apply(params, old, x, value)[::-1], state, x)[::-1]

    return gradient_of(steps)(params, state, twice(x))


def checkpoint(apply, *arguments):
    return gradient_of(jax.checkpoint(apply, static_argnums=3))(*arguments)


def shard_map(apply, *arguments):
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    whole, rows = PartitionSpec(), PartitionSpec("batch")

    def split(params, state, x, value):
        def one(*own):
            y, updated = apply(*own, value)
            return y, jax.tree.map(lambda leaf: leaf[None], updated)

        return jax.shard_map(one, mesh=mesh, in_specs=(whole, whole, rows), out_specs=rows)(
            params, state, x
        )

    return gradient_of(split)(*arguments)


def transposed_twice(apply, params, state, x):
    y, linear = jax.linearize(lambda x: apply(params, state, x, 0.3)[0], x)
    pull = jax.linear_transpose(linear, x)
    return pull(y), jax.linear_transpose(pull, y)((x,))


TRANSFORMATIONS = [
    *(grad, vmap_of_grad_over_weights, jvp, grad_of_state_and_settings, shard_map, hessian),
    *(grad_of_grad, vmap_of_grad_over_inputs, grad_of_nested_vmaps, traced_settings),
    *(grad_of_scan, checkpoint, transposed_twice),
]


def results(transformation, build, mode, dtype=np.float32, fuse=True):
    """All that a transformation gives, as one row for each of its parts."""

    def apply(params, state, x, value):
        model = build(value) if fuse else unfused(build(value))
        return model.apply(params, state, x, mode)

    weights, x = weights_for(build(), build.shape), normal(*build.shape).astype(dtype)
    if dtype == np.float64:
        weights = jax.tree.map(lambda leaf: leaf.astype(dtype), weights)
    with jax.enable_x64(dtype == np.float64):
        found = quickly(lambda *arguments: transformation(apply, *arguments), *weights, x)
    parts = found if isinstance(found, tuple) else [found]
    return [np.concatenate([np.ravel(a) for a in jax.tree.leaves((part, 0.0))]) for part in parts]


def mode_for(seed):
    return jc.eval_mode() if seed % 3 == 2 else jc.train_mode(KEY)


def thorough_unless(is_quick, *values):
    return pytest.param(*values, marks=[] if is_quick else pytest.mark.thorough)


@pytest.mark.parametrize(
    ("seed", "transformation"),
    [thorough_unless(seed < 5, seed, one) for seed, one in enumerate(TRANSFORMATIONS * 3)],
)
def test_fusion_changes_only_rounding(seed, transformation):
    arguments = transformation, RandomModel(seed), mode_for(seed)
    fused = results(*arguments)
    assert_close(fused, results(*arguments, np.float64, fuse=False), 1e-4)
    assert_close(fused, results(*arguments, fuse=False), 1e-4)


@pytest.mark.parametrize("seed", [thorough_unless(seed == 0, seed) for seed in range(6)])
def test_bfloat16_stays_near_float32(seed):
    arguments = grad, RandomModel(seed, smooth=True), mode_for(seed)
    assert_close(results(*arguments, jnp.bfloat16), results(*arguments, fuse=False), 2**-4)


def test_any_two_neighbours_keep_their_order():
    layers = [jc.batch_norm(), jc.group_norm(2), jc.layer_norm(), jc.relu(), jc.gelu()]
    layers += [jc.dropout(0.3), jc.conv(4, (2,)), jc.max_pool((2,), stride=1, padding="same")]
    layers += [jc.residual(jc.avg_pool((1,))), jc.residual(jc.conv(4, (2,))), jc.max_pool((2,))]
    x = jnp.asarray(normal(2, 5, 4))
    for pair in itertools.product(layers, repeat=2):
        model = jc.serial(*pair)
        weights = weights_for(model, x.shape)
        for mode in (jc.train_mode(KEY), jc.eval_mode()):
            got, expected = (one.apply(*weights, x, mode) for one in (model, unfused(model)))
            assert_close(got, expected)


@needs_kernels
def test_these_models_do_fuse():
    def count(model, shape):
        weights = weights_for(model, shape)
        return len(launches_of(model.apply, *weights, normal(*shape), jc.train_mode(KEY)))

    builds = [RandomModel(seed) for seed in range(5)]
    assert all(count(b(), b.shape) < count(unfused(b()), b.shape) for b in builds)


def test_gradients_pass_through_the_moments_that_a_convolution_sums():
    model, x = jc.serial(jc.conv(3, 3), jc.batch_norm(0.5)), normal(2, 5, 5, 2)

    def gradients(model):
        def apply(params, state, x, value):
            return model.apply(params, state, x, jc.train_mode())

        arguments = *weights_for(model, x.shape), x
        return quickly(lambda *given: grad_of_state_and_settings(apply, *given), *arguments)

    assert_close(gradients(model), gradients(unfused(model)))


def test_a_linear_run_has_a_transpose():
    model = jc.serial(jc.dropout(0.5), jc.conv(4, 3, use_bias=False), jc.avg_pool(2))
    x = normal(2, 6, 6, 3)
    weights = weights_for(model, x.shape)

    def both(x):
        def forward(x):
            return model.apply(*weights, x, jc.train_mode(KEY))[0]

        y, pull = jax.vjp(forward, x)
        return jax.linear_transpose(forward, x)(y), pull(y)

    assert_close(*quickly(both, x))


@pytest.mark.parametrize(
    ("layer", "params"),
    [
        (jc.conv(4, 9, padding="valid"), {"kernel": np.ones((9, 9, 4, 4)), "bias": np.ones(4)}),
        (jc.conv(4, 1), {"kernel": np.ones((1, 1, 4, 4)), "bias": np.ones(3)}),
        (jc.group_norm(3), {"scale": np.ones(4), "bias": np.ones(4)}),
        (jc.batch_norm(), {"scale": np.ones(4), "bias": np.ones(4)}),
        (jc.residual(jc.serial(jc.tanh(), jc.max_pool(2))), {}),
        (jc.parallel(jc.tanh(), jc.avg_pool(2), merge="sum"), {}),
        (jc.max_pool((2,)), {}),
        (jc.dropout(0.5), {}),
    ],
)
def test_errors_are_the_same_fused_or_not(layer, params):
    model = jc.serial(jc.max_pool(2), jc.silu(), inner=jc.serial(jc.relu(), faulty=layer))

    def message(model):
        def apply(x):
            return model.apply({"inner": {"faulty": params}}, {}, x, jc.train_mode())

        with pytest.raises(jc.LayerError, match="inner/faulty") as caught:
            jax.eval_shape(apply, normal(2, 8, 8, 4))
        return str(caught.value)

    assert message(model) == message(unfused(model))
