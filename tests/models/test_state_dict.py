"""Each module's weights reach its own layer, whatever has become of the dict's order."""

import tempfile

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxcnn as jc
from tests.helpers import assert_close, normal


def through_a_file(tensors):
    with tempfile.TemporaryDirectory() as folder:
        safetensors.numpy.save_file(tensors, f"{folder}/weights.safetensors")
        return safetensors.numpy.load_file(f"{folder}/weights.safetensors")


REORDERINGS = {
    "sorted": lambda tensors: jax.tree.map(np.asarray, tensors),
    "safetensors": through_a_file,
    "reversed": lambda tensors: dict(reversed(tensors.items())),
}
reorderings = pytest.mark.parametrize("reorder", REORDERINGS.values(), ids=REORDERINGS)


def linear_modules(names, widths=None):
    """Linear modules that run in the order of `names`. Each one's bias holds its place."""
    names, tensors = names.split(), {}
    widths = widths or [1] * (len(names) + 1)
    for place, name in enumerate(names):
        tensors[f"{name}.weight"] = np.ones((widths[place + 1], widths[place]), np.float32)
        tensors[f"{name}.bias"] = np.full(widths[place + 1], place, np.float32)
    return tensors


def places(model, tensors, modules=None):
    params, _ = jc.models.from_torch(model, (1, 1), tensors, modules)
    return [params[name]["bias"][0].item() for name in model.children]


@reorderings
def test_numbers_names_or_shapes_give_the_order(reorder):
    three = jc.serial(*[jc.dense(1)] * 3)
    for names in ("2 9 10", "fc2 fc9 fc10", "mixed3b mixed4a mixed4b", "net.9.a net.10.a net.11"):
        assert places(three, reorder(linear_modules(names))) == [0, 1, 2]
    tensors = reorder(linear_modules("encoder middle decoder"))
    named = jc.serial(encoder=jc.dense(1), middle=jc.dense(1), decoder=jc.dense(1))
    assert places(named, tensors) == [0, 1, 2]
    tensors = reorder(linear_modules("encoder middle decoder", [1, 2, 3, 1]))
    assert places(jc.serial(jc.dense(2), jc.dense(3), jc.dense(1)), tensors) == [0, 1, 2]


@reorderings
@pytest.mark.parametrize("names", ["encoder decoder", "b.0 a.0", "conv3x3 conv1x1"])
def test_a_tie_is_an_error_unless_the_order_was_kept_or_is_given(reorder, names):
    model, tensors = jc.serial(*[jc.dense(1)] * 2), linear_modules(names)
    assert places(model, tensors) == places(model, reorder(tensors), names.split()) == [0, 1]
    with pytest.raises(ValueError, match=r"Both .* fit the layer at 'dense_0'.*modules="):
        places(model, reorder(tensors))


def test_a_sorted_dict_is_known_without_biases_and_with_mixed_dtypes():
    model, one = jc.serial(*[jc.dense(1, use_bias=False)] * 3), np.ones((1, 1), np.float32)
    for last in (one, one.astype(np.float16)):
        with pytest.raises(ValueError, match="has been sorted"):
            names = "abc" if last is one else "bca"
            tensors = {f"{n}.weight": t for n, t in zip(names, (one, one, last), strict=True)}
            jc.models.from_torch(model, (1, 1), tensors)


def test_shared_names_outrank_the_order_of_definition():
    model = jc.serial(decoder=jc.dense(1), encoder=jc.dense(1))
    assert places(model, linear_modules("encoder decoder")) == [1, 0]


def test_a_module_of_several_layers_is_one_of_the_models_blocks():
    block = jc.serial(jc.dense(1), jc.dense(1))
    tensors = REORDERINGS["sorted"](linear_modules("stem layer.0 layer.1"))
    params, _ = jc.models.from_torch(jc.serial(jc.dense(1), block), (1, 1), tensors)
    assert [leaf.item() for leaf in jax.tree.leaves(params)[::2]] == [0, 1, 2]


def test_the_module_that_does_not_fit_is_named():
    tensors = REORDERINGS["sorted"](linear_modules("z.0 z.1 a", [1, 2, 4, 1]))
    with pytest.raises(ValueError, match=r"'z\.1'.* does not fit dense\(3\)"):
        places(jc.serial(jc.dense(2), jc.dense(3), jc.dense(1)), tensors)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


def chain(torch, **modules):
    sequence = torch.nn.Sequential()
    for name, module in modules.items():
        sequence.add_module(name, module)
    return sequence.eval()


def fork(torch, merge, **branches):
    class Fork(torch.nn.ModuleDict):
        def forward(self, x):
            return merge([branch(x) for branch in self.values()])

    return Fork(branches)


def arrays(torch, module):
    """The state dict as NumPy arrays, with kernels large enough to carry a signal to the end."""
    for tensor in module.parameters():
        if tensor.ndim > 1:
            torch.nn.init.kaiming_normal_(tensor)
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


def outputs(torch, module, x):
    return module(torch.tensor(x).movedim(-1, 1)).detach().numpy()


def test_pytorchs_own_dict_may_be_alphabetical(torch):
    theirs = chain(torch, **{name: torch.nn.Linear(1, 1, bias=False) for name in "ab"})
    model = jc.serial(*[jc.dense(1, use_bias=False)] * 2)
    params, _ = jc.models.from_torch(model, (1, 1), theirs.state_dict())
    assert params["dense_1"]["kernel"].item() == theirs.b.weight.item()


def test_a_bottlenecks_last_convolution_is_not_its_shortcut():
    shapes = {"conv1": (2, 2, 3, 3), "layer1.0.conv1": (2, 2, 1, 1), "layer1.0.conv2": (2, 2, 3, 3)}
    shapes |= {"layer1.0.conv3": (8, 2, 1, 1), "layer1.0.downsample.0": (8, 2, 1, 1)}
    tensors = {"fc.weight": normal(3, 8), "fc.bias": normal(3)}
    for place, (name, shape) in enumerate(shapes.items()):
        tensors[f"{name}.weight"] = np.full(shape, place, np.float32)
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        for statistic in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{statistic}"] = np.full(shape[0], place, np.float32)
    model = jc.models.resnet(3, depths=(1,), bottleneck=True, width=2, small_images=True)
    params, _ = jc.models.from_torch(model, (1, 4, 4, 2), dict(sorted(tensors.items())))
    block = params["body"]["stage_1"]["residual_0"]
    assert block["body"]["conv_2"]["kernel"].max() == block["body"]["batch_norm_2"]["bias"][0] == 3
    assert block["shortcut"]["conv_0"]["kernel"].max() == 4


def test_torchvisions_googlenet(torch):
    nn = torch.nn

    def unit(features, size, stride=1):
        conv = nn.LazyConv2d(max(1, features // 16), size, stride, size // 2, bias=False)
        return chain(torch, conv=conv, bn=nn.LazyBatchNorm2d(1e-3), relu=nn.ReLU())

    def inception(a, b, c, d, e, f):
        return fork(
            torch,
            lambda maps: torch.cat(maps, 1),
            branch1=unit(a, 1),
            branch2=nn.Sequential(unit(b, 1), unit(c, 3)),
            branch3=nn.Sequential(unit(d, 1), unit(e, 3)),
            branch4=nn.Sequential(nn.MaxPool2d(3, 1, 1), unit(f, 1)),
        )

    theirs = chain(
        torch,
        conv1=unit(64, 7, 2),
        maxpool1=nn.MaxPool2d(3, 2, ceil_mode=True),
        conv2=unit(64, 1),
        conv3=unit(192, 3),
        maxpool2=nn.MaxPool2d(3, 2, ceil_mode=True),
        inception3a=inception(64, 96, 128, 16, 32, 32),
        inception3b=inception(128, 128, 192, 32, 96, 64),
        maxpool3=nn.MaxPool2d(3, 2, ceil_mode=True),
        inception4a=inception(192, 96, 208, 16, 48, 64),
        inception4b=inception(160, 112, 224, 24, 64, 64),
        inception4c=inception(128, 128, 256, 24, 64, 64),
        inception4d=inception(112, 144, 288, 32, 64, 64),
        inception4e=inception(256, 160, 320, 32, 128, 128),
        maxpool4=nn.MaxPool2d(2, 2, ceil_mode=True),
        inception5a=inception(256, 160, 320, 32, 128, 128),
        inception5b=inception(384, 192, 384, 48, 128, 128),
        avgpool=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        fc=nn.LazyLinear(5),
    )
    x = normal(2, 40, 40, 3)
    outputs(torch, theirs, x)  # This fixes the lazy modules' sizes.
    tensors = dict(sorted((arrays(torch, theirs) | {"aux1.fc1.weight": normal(2, 2)}).items()))
    with pytest.raises(ValueError, match="transform_input=True"):
        jc.models.from_torch(jc.models.googlenet(5, width=4), x, tensors)
    model = jc.models.googlenet(5, width=4, transform_input=True)
    pixels = x * np.float32([0.229, 0.224, 0.225]) + np.float32([0.485, 0.456, 0.406])
    got = jc.predict(model, *jc.models.from_torch(model, x, tensors), x)
    assert_close(got, outputs(torch, theirs, 2 * pixels - 1), 1e-4)


def test_googlenet_leaves_its_input_unless_asked():
    first = jc.models.googlenet(transform_input=False).children["body"].children["transform_input"]
    assert first.op == jc.ops.Identity()


@pytest.mark.parametrize("size", [(14, 14), (20, 17), (6, 18)])
def test_timms_vgg_slides_its_dense_layers_over_larger_maps(torch, size):
    nn = torch.nn
    theirs = chain(
        torch,
        features=nn.Sequential(nn.Conv2d(3, 2, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        enlarge=nn.AdaptiveAvgPool2d([max(7, side // 2) for side in size]),
        pre_logits=chain(
            torch, fc1=nn.Conv2d(2, 128, 7), a=nn.ReLU(), fc2=nn.Conv2d(128, 128, 1), b=nn.ReLU()
        ),
        head=chain(torch, pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), fc=nn.Linear(128, 5)),
    )
    x, tensors = normal(2, *size, 3), dict(sorted(arrays(torch, theirs).items()))
    sliding, pooling = (jc.models.vgg(5, depths=(1,), width=2, sliding=s) for s in (True, False))
    got = jc.predict(sliding, *jc.models.from_torch(sliding, x, tensors), x)
    assert_close(got, outputs(torch, theirs, x))
    if max(size) > 14:
        with pytest.raises(ValueError, match="sliding=True"):
            jc.models.from_torch(pooling, x, tensors)
    else:
        assert_close(jc.predict(pooling, *jc.models.from_torch(pooling, x, tensors), x), got)
