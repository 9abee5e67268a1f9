"""Each benchmark network, described once. The runners build it in their own library.

A network is a list of operations on channels-last data. A convolution pads by half its kernel.
"""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Op:
    kind: str
    settings: dict[str, Any] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["settings"][name]
        except KeyError:
            raise AttributeError(name) from None


def conv(features, size, stride=1, groups=1, bias=True, padding=None):
    padding = size // 2 if padding is None else padding
    return Op("conv", locals())


def conv_transpose(features, size):
    """With a stride of its size, and no padding."""
    return Op("conv_transpose", locals())


def max_pool(size, stride=None, padding=0):
    stride = stride or size
    return Op("max_pool", locals())


def avg_pool(size):
    return Op("avg_pool", {"size": size, "stride": size, "padding": 0})


def dense(features, bias=True):
    return Op("dense", locals())


def dropout(rate):
    return Op("dropout", locals())


def add(*branches):
    return Op("add", locals())


def concat(*branches):
    return Op("concat", locals())


relu, gelu, flatten = Op("relu"), Op("gelu"), Op("flatten")
batch_norm, layer_norm, global_pool = Op("batch_norm"), Op("layer_norm"), Op("global_pool")


@dataclass(frozen=True)
class Network:
    shape: tuple[int, ...]
    ops: list[Op]
    #: Whether labels are class numbers. If not, the loss is the mean squared output.
    classifies: bool = True


def output_shape(ops: list[Op], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape after `ops`, for the libraries that must be told each layer's input width."""
    for op in ops:
        batch, *size, channels = shape
        if op.kind in ("conv", "max_pool", "avg_pool"):
            size = [(n + 2 * op.padding - op.size) // op.stride + 1 for n in size]
        elif op.kind in ("conv_transpose", "upsample"):
            size = [n * op.size for n in size]
        elif op.kind == "adaptive_pool":
            size = [op.size for _ in size]
        elif op.kind in ("add", "concat"):
            ends = [output_shape(branch, shape) for branch in op.branches]
            size = ends[0][1:-1]
            channels = sum(end[-1] for end in ends) if op.kind == "concat" else ends[0][-1]
        elif op.kind in ("flatten", "global_pool"):
            size, channels = [], channels * (math.prod(size) if op.kind == "flatten" else 1)
        shape = (batch, *size, op.settings.get("features", channels))
    return shape


def _unit(features, size, stride=1, groups=1):
    return [conv(features, size, stride, groups, bias=False), batch_norm, relu]


def _small(first, second, hidden, rate=0.5):
    stages = [op for width in (first, second) for op in (conv(width, 3), relu, max_pool(2))]
    return [*stages, flatten, dense(hidden), relu, dropout(rate), dense(10)]


def _vgg():
    stages = ([conv(w, 3), batch_norm, relu] * 2 + [max_pool(2)] for w in (32, 64, 128))
    return [*(op for stage in stages for op in stage), flatten, dense(10)]


def _lenet():
    features = [conv(6, 5), relu, avg_pool(2), conv(16, 5, padding=0), relu, avg_pool(2)]
    return [*features, flatten, dense(120), relu, dense(84), relu, dense(10)]


def _resnet18(stem, classes):
    ops = list(stem)
    for width in (64, 128, 256, 512):
        for stride in (1 if width == 64 else 2, 1):
            body = _unit(width, 3, stride) + _unit(width, 3)[:-1]
            ops += [add(body, _unit(width, 1, stride)[:-1] if stride > 1 else []), relu]
    return [*ops, global_pool, dense(classes)]


def _separable():
    ops, width = _unit(32, 3, 2), 32
    for features, stride in ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1)):
        ops += _unit(width, 3, stride, groups=width) + _unit(features, 1)
        width = features
    return [*ops, global_pool, dense(10)]


def _all_convolutional():
    ops = [dropout(0.2)]
    for width in (48, 96):
        ops += [conv(width, 3), relu, conv(width, 3), relu, conv(width, 3, 2), relu, dropout(0.5)]
    return [*ops, conv(96, 3), relu, conv(96, 1), relu, conv(10, 1), global_pool]


def _large_kernels():
    ops = [conv(24, 7), relu, max_pool(3, 2), conv(48, 5), relu, max_pool(3, 2)]
    return [*ops, conv(72, 5), relu, max_pool(3, 2), flatten, dense(100), relu, dense(10)]


def _googlenet():
    def inception(a, b, c, d, e, f):
        pooled = [max_pool(3, 1, 1), *_unit(f, 1)]
        return concat(_unit(a, 1), _unit(b, 1) + _unit(c, 3), _unit(d, 1) + _unit(e, 3), pooled)

    halve = max_pool(3, 2, 1)
    return [
        *(*_unit(64, 7, 2), halve, *_unit(64, 1), *_unit(192, 3), halve),
        *(inception(64, 96, 128, 16, 32, 32), inception(128, 128, 192, 32, 96, 64), halve),
        *(inception(192, 96, 208, 16, 48, 64), inception(160, 112, 224, 24, 64, 64)),
        *(inception(128, 128, 256, 24, 64, 64), inception(112, 144, 288, 32, 64, 64)),
        *(inception(256, 160, 320, 32, 128, 128), max_pool(2)),
        *(inception(256, 160, 320, 32, 128, 128), inception(384, 192, 384, 48, 128, 128)),
        *(global_pool, dropout(0.2), dense(1000)),
    ]


def _convnext():
    ops = [conv(40, 4, 4, padding=0), layer_norm]
    for width, depth in ((40, 2), (80, 2), (160, 6), (320, 2)):
        ops += [layer_norm, conv(width, 2, 2, padding=0)] if width > 40 else []
        body = [conv(width, 7, groups=width), layer_norm, conv(4 * width, 1), gelu, conv(width, 1)]
        ops += [add(body, [])] * depth
    return [*ops, global_pool, layer_norm, dense(1000)]


def _unet(width, depth):
    twice = _unit(width, 3) * 2
    if not depth:
        return twice
    below = [max_pool(2), *_unet(2 * width, depth - 1), conv_transpose(width, 2)]
    return [*twice, concat([], below), *twice]


def _plain(widths, size, pool):
    stages = (op for width in widths for op in (*_unit(width, size), max_pool(pool)))
    return [*stages, global_pool, dense(10)]


NETWORKS = {
    "small": Network((128, 28, 28, 1), _small(32, 64, 128)),
    "vgg": Network((128, 32, 32, 3), _vgg()),
    "lenet": Network((128, 28, 28, 1), _lenet()),
    "resnet18-32": Network((32, 32, 32, 3), _resnet18(_unit(64, 3), 10)),
    "resnet18-224": Network(
        (8, 224, 224, 3), _resnet18([*_unit(64, 7, 2), max_pool(3, 2, 1)], 1000)
    ),
    "separable": Network((32, 64, 64, 3), _separable()),
    "all-conv": Network((64, 32, 32, 3), _all_convolutional()),
    "large-kernels": Network((32, 47, 47, 3), _large_kernels()),
    "googlenet": Network((8, 224, 224, 3), _googlenet()),
    "convnext": Network((8, 224, 224, 3), _convnext()),
    "unet": Network((8, 96, 96, 3), [*_unet(16, 3), conv(3, 1)]),
    "1d": Network((64, 1024, 4), _plain((32, 64, 128), 7, 4)),
    "3d": Network((8, 24, 24, 24, 1), _plain((16, 32, 64), 3, 2)),
}


def _alone(op, small, large, name=None):
    """One layer at two sizes."""
    sizes = {"small": small, "large": large}
    return {
        f"{name or op.kind}-{size}": Network(shape, [op], False) for size, shape in sizes.items()
    }


_MAPS, _SEQUENCES = ((16, 14, 14, 32), (32, 48, 48, 64)), ((16, 20, 16), (64, 100, 128))
_HALF_MAPS = (16, 7, 7, 32), (32, 24, 24, 64)
LAYERS = {
    **_alone(conv_transpose(32, 2), (16, 7, 7, 32), (32, 32, 32, 64)),
    **_alone(Op("upsample", {"size": 2, "method": "nearest"}), *_HALF_MAPS),
    **_alone(Op("upsample", {"size": 2, "method": "linear"}), *_HALF_MAPS, "linear_upsample"),
    **_alone(max_pool(2), *_MAPS),
    **_alone(avg_pool(2), *_MAPS),
    **_alone(batch_norm, *_MAPS),
    **_alone(dropout(0.2), *_MAPS),
    **_alone(Op("adaptive_pool", {"size": 2}), *_MAPS),
    **_alone(layer_norm, *_MAPS),
    **_alone(Op("group_norm", {"groups": 8}), *_MAPS),
    **_alone(Op("channel_dropout", {"rate": 0.2}), *_MAPS),
    **_alone(Op("drop_path", {"rate": 0.2}), *_MAPS),
    **_alone(Op("rnn", {"features": 128}), *_SEQUENCES),
    **_alone(Op("lstm", {"features": 128}), *_SEQUENCES),
    **_alone(Op("gru", {"features": 128}), *_SEQUENCES),
    **_alone(dense(4096), (8, 4096), (256, 4096)),
    **_alone(Op("low_rank", {"features": 4096, "rank": 64}), (8, 4096), (256, 4096)),
    **_alone(Op("monarch", {"features": 4096, "blocks": 16}), (8, 4096), (256, 4096)),
    **_alone(Op("btt", {"features": 4096}), (8, 4096), (256, 4096)),
}


def small(rate: float) -> Network:
    return Network(NETWORKS["small"].shape, _small(32, 64, 128, rate))


def light(rate: float) -> Network:
    return Network(NETWORKS["small"].shape, _small(8, 16, 64, rate))


def tiny(rate: float) -> Network:
    """For the 8×8 digits."""
    return Network((32, 8, 8, 1), _small(8, 16, 32, rate))


def fashion() -> Network:
    """The network of `examples/train.py`."""
    stages = (
        op for w in (32, 64) for op in (conv(w, 3, bias=False), max_pool(2), batch_norm, relu)
    )
    head = [dense(128, bias=False), batch_norm, relu, dropout(0.1), dense(10)]
    return Network((128, 28, 28, 1), [*stages, flatten, *head])
