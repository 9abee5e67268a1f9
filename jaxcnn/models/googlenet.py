"""GoogLeNet (Szegedy et al., 2014), in torchvision's form: batch norm, and no 5×5 kernels."""

from jax.typing import ArrayLike

from jaxcnn.core.combinators import parallel, serial
from jaxcnn.core.layer import Layer
from jaxcnn.layers.dropout import dropout
from jaxcnn.layers.pool import global_avg_pool, max_pool
from jaxcnn.layers.scaling import normalize
from jaxcnn.layers.shaping import identity
from jaxcnn.models.blocks import classifier, conv_norm_relu

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def googlenet(
    classes: int = 1000,
    *,
    width: int = 64,
    rate: ArrayLike = 0.2,
    transform_input: bool | None = None,
) -> Layer:
    """GoogLeNet without its auxiliary heads. All its channels scale with `width`.

    `transform_input` turns images normalised for ImageNet into ones from -1 to 1, as torchvision's
    published weights need. `None` is like `False`, but `from_torch` then asks which is meant.
    """

    def unit(features: int, size: int, stride: int = 1) -> list[Layer]:
        return conv_norm_relu(max(1, features * width // 64), size, stride, epsilon=1e-3)

    def inception(
        direct: int, first: tuple[int, int], second: tuple[int, int], pooled: int
    ) -> Layer:
        return parallel(
            serial(*unit(direct, 1)),
            serial(*unit(first[0], 1), *unit(first[1], 3)),
            serial(*unit(second[0], 1), *unit(second[1], 3)),
            serial(max_pool(3, stride=1, padding=1), *unit(pooled, 1)),
        )

    first = {} if transform_input is None else {"transform_input": _transform(transform_input)}
    halve = max_pool(3, stride=2, ceil_mode=True)
    body = serial(
        **first,
        stem=serial(*unit(64, 7, 2), halve, *unit(64, 1), *unit(192, 3), halve),
        stage_3=serial(
            inception(64, (96, 128), (16, 32), 32),
            inception(128, (128, 192), (32, 96), 64),
            halve,
        ),
        stage_4=serial(
            inception(192, (96, 208), (16, 48), 64),
            inception(160, (112, 224), (24, 64), 64),
            inception(128, (128, 256), (24, 64), 64),
            inception(112, (144, 288), (32, 64), 64),
            inception(256, (160, 320), (32, 128), 128),
            max_pool(2, ceil_mode=True),
        ),
        stage_5=serial(
            inception(256, (160, 320), (32, 128), 128),
            inception(384, (192, 384), (48, 128), 128),
        ),
        pool=global_avg_pool(),
        drop=dropout(rate),
    )
    return classifier(body, classes)


def _transform(wanted: bool) -> Layer:
    """`(x * std + mean - 0.5) / 0.5`, or nothing."""
    centre = tuple((0.5 - m) / s for m, s in zip(_IMAGENET_MEAN, _IMAGENET_STD, strict=True))
    return normalize(centre, tuple(0.5 / s for s in _IMAGENET_STD)) if wanted else identity()
