"""Arrays side by side on the channel axis. XLA's own copy takes one thread and small pages."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.kernels import paired, platform
from jaxcnn.kernels.compiler import Buffers, launch
from jaxcnn.kernels.paired import Arrays, Shapes
from jaxcnn.kernels.stream.images import Image, copy, is_ragged
from jaxcnn.kernels.stream.source import Runs

# XLA can fuse fewer values with what is next to them, and a kernel takes only so many buffers.
_FEWEST_VALUES, _MOST_PARTS = 2**15, 16


def concatenate(parts: Sequence[Array]) -> Array:
    suits = 1 < len(parts) <= _MOST_PARTS and len({part.dtype for part in parts}) == 1
    suits = suits and all(map(platform.may_use_kernels, parts))
    # A kernel's result would not say how it is sharded.
    suits = suits and not any(jax.typeof(part).sharding.mesh.explicit_axes for part in parts)
    if not suits or sum(part.size for part in parts) < _FEWEST_VALUES:
        return jnp.concatenate(parts, -1)
    function = Concatenation(tuple(part.shape[-1] for part in parts))
    return paired.call(function, dict(zip(function.names, parts, strict=True)))["y"]


@dataclass(frozen=True)
class Concatenation:
    """Its gradients are slices, which XLA fuses with the sums that they mostly join."""

    widths: tuple[int, ...]
    differentiable = hints = ()
    treats_samples_apart = False

    @property
    def names(self) -> list[str]:
        return ["x", *(f"x{number}" for number in range(1, len(self.widths)))]

    def plain(self, operands: Arrays) -> Arrays:
        return {"y": jnp.concatenate([operands[name] for name in self.names], -1)}

    def plain_saved(self, operands: Arrays) -> Arrays:
        return {}

    def shapes(self, x: Any, saving: bool) -> Shapes:
        return {"y": jax.ShapeDtypeStruct((*x.shape[:-1], sum(self.widths)), x.dtype)}

    def forward(self, operands: Arrays, saving: bool) -> Arrays:
        runs = Runs(math.prod(operands["x"].shape[:-1]), sum(self.widths))

        def body(buffers: Buffers) -> None:
            y = Image(buffers["y"], (0, 0, 0, runs.channels))
            for _, box in runs.tasks():
                for number, (name, width) in enumerate(zip(self.names, self.widths, strict=True)):
                    part = Image(buffers[name], (0, 0, 0, width)).moved(box.corner)
                    place = y.moved(box.corner, sum(self.widths[:number]))
                    copy(place, part, box.extent, width, ragged=is_ragged(width))

        return launch("concatenate", body, operands, self.shapes(operands["x"], saving))

    def backward(self, operands: Arrays, wanted: Collection[str]) -> Arrays:
        raise AssertionError("A concatenation has only plain derivatives.")
