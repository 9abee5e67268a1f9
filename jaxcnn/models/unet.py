"""U-Net (Ronneberger et al., 2015), with padded convolutions and batch norm."""

from jaxcnn.core.combinators import parallel, serial
from jaxcnn.core.layer import Layer
from jaxcnn.core.settings import require_int
from jaxcnn.layers.conv import conv, conv_transpose
from jaxcnn.layers.pool import max_pool
from jaxcnn.layers.shaping import identity
from jaxcnn.models.blocks import conv_norm_relu


def unet(classes: int = 2, *, width: int = 64, depth: int = 4) -> Layer:
    """Logits for every pixel. The image's sides must be multiples of `2 ** depth`."""

    def level(features: int, below: int) -> Layer:
        twice = serial(*conv_norm_relu(features, 3) * 2)
        if not below:
            return twice
        deeper = serial(
            down=max_pool(2),
            level=level(2 * features, below - 1),
            up=conv_transpose(features, 2, stride=2),
        )
        return serial(encode=twice, join=parallel(skip=identity(), deeper=deeper), decode=twice)

    return serial(body=level(width, require_int("depth", depth, 0)), head=conv(classes, 1))
