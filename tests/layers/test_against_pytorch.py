"""Layers, and the loading of their weights, against PyTorch's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcnn as jc
from jaxcnn.layers.resized_crop import draw_boxes
from tests.helpers import KEY, assert_close, normal, quickly

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, forward, **children):
        super().__init__()
        self.run = forward
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.run(self, x)


def first(x):
    """With the channels first, as a tensor."""
    return torch.tensor(np.moveaxis(x, -1, 1))


def last(tensor):
    return np.moveaxis(tensor.detach().numpy(), 1, -1)


def assert_agree(theirs, ours, shape, training=False):
    """In outputs and in the gradient for the input. Gives our new state."""
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, 0.1, 0.3)
    x = normal(*shape)
    params, state = jc.models.from_torch(ours, x, theirs.state_dict())
    tensor = first(x).requires_grad_()
    expected = theirs.train(training)(tensor)
    expected.sin().sum().backward()

    def loss(x):
        y, updated = ours.apply(params, state, x, jc.Mode(training))
        return jnp.sin(y).sum(), (y, updated)

    gradient, (y, updated) = quickly(jax.grad(loss, has_aux=True), x)
    assert_close((y, gradient), (last(expected), last(tensor.grad)), 1e-4)
    return params, updated


def gated(activation, gate):
    def forward(m, x):
        return x * gate(m.fc2(activation(m.fc1(x.mean((2, 3), keepdim=True)))))

    return Net(forward, fc1=nn.Conv2d(8, 2, 1), fc2=nn.Conv2d(2, 8, 1))


def among_positions(m, x):
    tokens = x.flatten(2).mT
    return m.attention(tokens, tokens, tokens)[0].mT.reshape(x.shape)


def attending():
    return Net(among_positions, attention=nn.MultiheadAttention(8, 2, batch_first=True))


IMAGES = (2, 5, 6, 8)
PAIRS = {
    "pixel_shuffle": (nn.PixelShuffle(2), jc.pixel_shuffle(2), IMAGES),
    "instance_norm": (nn.InstanceNorm2d(8), jc.instance_norm(), IMAGES),
    "affine": (nn.InstanceNorm1d(8, affine=True), jc.instance_norm(affine=True), (2, 5, 8)),
    "prelu": (nn.PReLU(), jc.prelu(), IMAGES),
    "squeeze_excite": (gated(F.relu, F.sigmoid), jc.squeeze_excite(2), IMAGES),
    "other gates": (
        gated(F.silu, F.hardsigmoid),
        jc.squeeze_excite(2, activation=jc.silu(), gate=jc.hard_sigmoid()),
        IMAGES,
    ),
    "attention 1-D": (attending(), jc.attention(2), (2, 5, 8)),
    "attention 3-D": (attending(), jc.attention(2), (2, 2, 3, 2, 8)),
    "linear": (nn.Upsample((8, 4), mode="bilinear"), jc.resize((8, 4)), IMAGES),
    "linear, whole": (nn.Upsample((10, 6), mode="bilinear"), jc.resize((10, 6)), IMAGES),
    "nearest": (nn.Upsample((8, 4)), jc.resize((8, 4), "nearest"), IMAGES),
    "nearest-exact": (
        nn.Upsample((8, 5), mode="nearest-exact"),
        jc.resize((8, 5), "nearest-exact"),
        IMAGES,
    ),
    "antialias": (
        Net(lambda m, x: F.interpolate(x, (2, 7), mode="bilinear", antialias=True)),
        jc.resize((2, 7), antialias=True),
        IMAGES,
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_outputs_and_gradients(name):
    assert_agree(*PAIRS[name])


def test_embedding():
    theirs, ours, x = nn.Embedding(5, 1), jc.embedding(5, 1), np.array([[4, 0], [1, 4]], np.uint8)
    y, _ = ours.apply(*jc.models.from_torch(ours, x, theirs.state_dict()), x, jc.eval_mode())
    assert_close(y, theirs(torch.tensor(x).long()).detach().numpy())


@pytest.mark.parametrize(
    ("normalize", "training"),
    [
        (nn.utils.parametrizations.spectral_norm, False),
        (nn.utils.parametrizations.spectral_norm, True),
        (nn.utils.spectral_norm, False),
    ],
)
def test_spectral_norm(normalize, training):
    theirs = nn.Sequential(
        normalize(nn.Conv2d(2, 3, 2)),
        normalize(nn.ConvTranspose2d(3, 2, 2)),
        nn.Flatten(),
        normalize(nn.Linear(18, 4)),
    )
    layers = jc.conv(3, 2, padding=0), jc.conv_transpose(2, 2, padding=0), jc.flatten(), jc.dense(4)
    ours, x = jc.spectral_norm(jc.serial(*layers)), normal(2, 3, 3, 2)
    params, state = assert_agree(theirs, ours, x.shape, training)
    head = dict(theirs[3].named_parameters())
    weight = head["weight_orig" if "weight_orig" in head else "parametrizations.weight.original"]
    theirs.zero_grad()
    theirs.eval()(first(x)).sum().backward()
    grads = quickly(jax.grad(lambda p: ours.apply(p, state, x, jc.eval_mode())[0].sum()), params)
    expected = last(weight.grad.reshape(4, 2, 3, 3)).reshape(4, -1).T
    assert_close(grads["dense_0"]["kernel"], expected, 1e-4)


def test_a_random_resized_crop_is_the_resized_box():
    x, ranges = normal(6, 12, 9, 2), {"scale": (0.1, 1), "ratio": (0.5, 2)}
    layer = jc.random_resized_crop((5, 6), **ranges)
    y, (corners, sides) = quickly(
        lambda x: (
            layer.apply({}, {}, x, jc.train_mode(KEY))[0],
            draw_boxes(KEY, 6, (12, 9), **ranges),
        ),
        x,
    )
    for image, got, (top, left), (height, width) in zip(
        x, y, corners.astype(int), sides.astype(int), strict=True
    ):
        box = first(image[None, top : top + height, left : left + width])
        assert_close(got, last(F.interpolate(box, (5, 6), mode="bilinear", antialias=True))[0])


def classifier(flatten):
    """Its children are defined in another order than they run."""

    def theirs(m, x):
        return m.out(m.fc(m.conv(x).relu().flatten(1)).relu())

    def ours(m, x):
        return m.out(jax.nn.relu(m.fc(flatten(m, jax.nn.relu(m.conv(x))))))

    modules = {"out": nn.Linear(4, 2), "fc": nn.Linear(12, 4), "conv": nn.Conv2d(2, 3, 2)}
    layers = {"out": jc.dense(2), "fc": jc.dense(4), "conv": jc.conv(3, 2, padding=0)}
    return Net(theirs, **modules), ours, layers


def test_a_module_that_flattens_with_a_child_or_with_the_channels_first():
    theirs, forward, layers = classifier(lambda m, x: m.flatten(x))
    assert_agree(theirs, jc.module(forward, flatten=jc.flatten(), **layers), (2, 3, 3, 2))
    theirs, forward, layers = classifier(lambda m, x: x.transpose(0, 3, 1, 2).reshape(len(x), -1))
    assert_agree(theirs, jc.module(forward, **layers), (2, 3, 3, 2))


@pytest.mark.parametrize(
    ("flatten", "more"),
    [
        (lambda m, x: x.reshape(len(x), -1), {}),
        (lambda m, x: jax.nn.relu(m.flatten(x)), {"flatten": jc.flatten()}),
    ],
)
def test_a_module_in_which_the_order_is_lost_is_refused(flatten, more):
    theirs, forward, layers = classifier(flatten)
    with pytest.raises(ValueError, match="cannot be followed through the forward function"):
        jc.models.from_torch(
            jc.module(forward, **layers, **more), (2, 3, 3, 2), theirs.state_dict()
        )
