"""Pairs a function's CPU kernels with its plain form, so that every transformation works.

The kernels compute values and first reverse derivatives. Any other derivative, and any program
that kernels cannot serve, gets the plain form. The choice is made when a program is lowered.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, partial_eval
from jax.sharding import PartitionSpec

from jaxcnn.kernels import platform
from jaxcnn.kernels.window import is_fixed

Arrays = dict[str, Array]
Shapes = dict[str, jax.ShapeDtypeStruct]


class Paired(Protocol):
    """A hashable function of named arrays. One operand is `x`, and one result may be `y`."""

    def plain(self, operands: Arrays) -> Arrays: ...

    def plain_saved(self, operands: Arrays) -> Arrays:
        """What `forward` saves. A backward pass may get kernels though the forward one did not.

        It may give the results too, if it has worked them out on the way.
        """

    def shapes(self, x: Any, saving: bool) -> Shapes:
        """The results, and with `saving` what else `backward` needs from `forward`."""

    def forward(self, operands: Arrays, saving: bool) -> Arrays: ...

    def backward(self, operands: Arrays, wanted: Collection[str]) -> Arrays:
        """Gradients by their operands' names, from the operands, what was saved, and `d_y`."""

    @property
    def differentiable(self) -> Collection[str]:
        """The operands that `backward` has gradients for."""

    @property
    def hints(self) -> Collection[str]:
        """Operands that only save the kernels some work. The plain form does not read them."""

    @property
    def treats_samples_apart(self) -> bool: ...


@runtime_checkable
class Joined(Protocol):
    """A function that joins others, where a backward pass may need the values between them."""

    @property
    def has_own_gradient(self) -> bool: ...

    def apart(self, operands: Arrays) -> Arrays:
        """The same results, by one call for each part."""


def call(function: Paired, operands: Arrays) -> Arrays:
    # Sizes are free only in an export, where ONNX may have one operator for the whole function.
    if is_fixed(operands["x"].shape) and not platform.may_use_kernels(operands["x"]):
        return function.plain(operands)
    varying = platform.vary_together(*operands.values())
    return _Forward(function, saving=False).bind(dict(zip(operands, varying, strict=True)))


paired_p = Primitive("jaxcnn_kernel")
paired_p.multiple_results = True


@dataclass(frozen=True)
class _Step:
    """One use of the primitive. A derivative `d_name` has the shape of `name`."""

    def shapes(self, operands: dict[str, Any]) -> Shapes:
        raise NotImplementedError

    def plain(self, operands: Arrays) -> Arrays:
        raise NotImplementedError

    def fast(self, operands: Arrays) -> Arrays:
        return self.plain(operands)

    def jvp(self, operands: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        """Here and in `transpose`, a derivative that is left out is zero."""
        return _jvp_of(self.plain, operands, tangents)

    def transpose(self, known: Arrays, unknown: Shapes, cotangents: Arrays) -> Arrays:
        def linear(varied: Arrays) -> Arrays:
            return _only(self.plain(known | varied), cotangents)

        like = next(iter(cotangents.values()))
        zeros = {name: jnp.zeros_like(like, a.dtype, a.shape) for name, a in unknown.items()}
        return jax.vjp(linear, zeros)[1](cotangents)[0]

    def bind(self, operands: Arrays) -> Arrays:
        results = paired_p.bind(*operands.values(), step=self, names=tuple(operands))
        return dict(zip(self.shapes(operands), results, strict=True))


@dataclass(frozen=True)
class _Forward(_Step):
    function: Paired
    saving: bool

    def shapes(self, operands: dict[str, Any]) -> Shapes:
        return self.function.shapes(operands["x"], self.saving)

    def plain(self, operands: Arrays) -> Arrays:
        saved = self.function.plain_saved(operands) if self.saving else {}
        return saved if "y" in saved else self.function.plain(operands) | saved

    def fast(self, operands: Arrays) -> Arrays:
        return self.function.forward(operands, self.saving)

    def jvp(self, operands: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        if isinstance(self.function, Joined) and not self.function.has_own_gradient:
            return _jvp_of(self.function.apart, operands, tangents)
        results = _Forward(self.function, saving=True).bind(operands)
        outputs = self.function.shapes(operands["x"], saving=False)
        saved = {name: result for name, result in results.items() if name not in outputs}
        varied = tuple(name for name in tangents if name not in self.function.hints)
        derivatives = {f"d_{name}": tangents[name] for name in varied}
        linear = (
            _Tangent(self.function, varied).bind(operands | saved | derivatives) if varied else {}
        )
        return _only(results, self.shapes(operands)), linear


@dataclass(frozen=True)
class _Tangent(_Step):
    """Under `grad` it is never computed, only transposed."""

    function: Paired
    varied: tuple[str, ...]

    def shapes(self, operands: dict[str, Any]) -> Shapes:
        return self.function.shapes(operands["x"], saving=False)

    def plain(self, operands: Arrays) -> Arrays:
        tangents = {name: operands[f"d_{name}"] for name in self.varied}
        return _Step.jvp(_Forward(self.function, saving=False), operands, tangents)[1]

    def transpose(self, known: Arrays, unknown: Shapes, cotangents: Arrays) -> Arrays:
        wanted = tuple(name for name in self.varied if f"d_{name}" in unknown)
        operands = {name: array for name, array in known.items() if not name.startswith("d_")}
        backward = _Backward(self.function, wanted)
        operands |= {f"d_{name}": cotangent for name, cotangent in cotangents.items()}
        has_kernels = set(cotangents) == {"y"} and set(wanted) <= set(self.function.differentiable)
        gradients = backward.bind(operands) if has_kernels else backward.plain(operands)
        return {f"d_{name}": gradient for name, gradient in gradients.items()}


@dataclass(frozen=True)
class _Backward(_Step):
    function: Paired
    wanted: tuple[str, ...]

    def shapes(self, operands: dict[str, Any]) -> Shapes:
        return {name: _shape_of(operands[name]) for name in self.wanted}

    def plain(self, operands: Arrays) -> Arrays:
        cotangents = {name[2:]: array for name, array in operands.items() if name.startswith("d_")}

        def forward(varied: Arrays) -> Arrays:
            return _only(self.function.plain(operands | varied), cotangents)

        return jax.vjp(forward, _only(operands, self.wanted))[1](cotangents)[0]

    def fast(self, operands: Arrays) -> Arrays:
        return self.function.backward(operands, self.wanted)


@dataclass(frozen=True)
class _Mapped(_Step):
    """A step under `vmap`, over the first axis of the operands in `mapped`."""

    inner: _Step
    mapped: frozenset[str]
    size: int

    def shapes(self, operands: dict[str, Any]) -> Shapes:
        shapes = self.inner.shapes(self._one_of(operands))
        return {n: jax.ShapeDtypeStruct((self.size, *a.shape), a.dtype) for n, a in shapes.items()}

    def plain(self, operands: Arrays) -> Arrays:
        return self._map(self.inner.plain, operands)

    def fast(self, operands: Arrays) -> Arrays:
        return self._map(self.inner.fast, operands)

    def jvp(self, operands: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        return self._map(self.inner.jvp, operands, tangents)

    def transpose(self, known: Arrays, unknown: Shapes, cotangents: Arrays) -> Arrays:
        def one(known: Arrays, cotangents: Arrays) -> Arrays:
            return self.inner.transpose(known, self._one_of(unknown), cotangents)

        found = jax.vmap(one, (self._axes(known), 0))(known, cotangents)
        return {name: a if name in self.mapped else a.sum(0) for name, a in found.items()}

    def _map(self, fn: Callable[..., Any], *trees: Arrays) -> Any:
        return jax.vmap(fn, tuple(map(self._axes, trees)), axis_size=self.size)(*trees)

    def _axes(self, arrays: Arrays) -> dict[str, int | None]:
        return {name: 0 if name in self.mapped else None for name in arrays}

    def _one_of(self, arrays: dict[str, Any]) -> Shapes:
        return {
            name: jax.ShapeDtypeStruct(a.shape[1:] if name in self.mapped else a.shape, a.dtype)
            for name, a in arrays.items()
        }


def _jvp_of(
    fn: Callable[[Arrays], Arrays], operands: Arrays, tangents: Arrays
) -> tuple[Arrays, Arrays]:
    return jax.jvp(lambda varied: fn(operands | varied), (_only(operands, tangents),), (tangents,))


def _only(arrays: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: arrays[name] for name in names}


def _shape_of(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _in_order(method: str, *arrays: Array, step: _Step, names: tuple[str, ...]) -> list[Array]:
    operands = dict(zip(names, arrays, strict=True))
    return list(_only(getattr(step, method)(operands), step.shapes(operands)).values())


def plainly(*arrays: Array, **params: Any) -> list[Array]:
    """A step's plain form, less the results that a derivative traces but has no use for."""
    traced = jax.make_jaxpr(functools.partial(_in_order, "plain", **params))(*arrays)
    needed, _ = partial_eval.dce_jaxpr(
        traced.jaxpr, [True] * len(traced.out_avals), instantiate=True
    )
    return jax.core.eval_jaxpr(needed, traced.consts, *arrays)


@paired_p.def_abstract_eval
def _result_types(*types: Any, step: _Step, names: tuple[str, ...]) -> list[Any]:
    whole = types[0].sharding.update(spec=PartitionSpec())
    shapes = step.shapes(dict(zip(names, types, strict=True))).values()
    return [
        types[0].update(shape=a.shape, dtype=a.dtype, weak_type=False, sharding=whole)
        for a in shapes
    ]


def _jvp(arrays: Any, tangents: Any, *, step: _Step, names: tuple[str, ...]) -> tuple[list, list]:
    operands = dict(zip(names, arrays, strict=True))
    varied = {name: t for name, t in zip(names, tangents, strict=True) if type(t) is not ad.Zero}
    results, linear = step.jvp(operands, varied)
    order = step.shapes(operands)
    zeros = {name: ad.Zero(jax.typeof(results[name]).to_tangent_aval()) for name in order}
    return list(_only(results, order).values()), list(_only(zeros | linear, order).values())


def _transpose(cotangents: Any, *arrays: Any, step: _Step, names: tuple[str, ...]) -> list:
    operands = dict(zip(names, arrays, strict=True))
    unknown = {name: _shape_of(a.aval) for name, a in operands.items() if ad.is_undefined_primal(a)}
    known = {name: array for name, array in operands.items() if name not in unknown}
    pairs = zip(step.shapes(known | unknown), cotangents, strict=True)
    given = {name: cotangent for name, cotangent in pairs if type(cotangent) is not ad.Zero}
    found = step.transpose(known, unknown, given) if given else {}
    return [found.get(name) for name in names]


def _batch(arrays: Any, axes: Any, *, step: _Step, names: tuple[str, ...]) -> tuple[list, list]:
    operands = dict(zip(names, arrays, strict=True))
    mapped = {name: axis for name, axis in zip(names, axes, strict=True) if axis is not None}
    stacked = {name: jnp.moveaxis(operands[name], axis, 0) for name, axis in mapped.items()}
    size = next(iter(stacked.values())).shape[0]
    shares_weights = set(mapped) == {"x", "skip"} & set(names)
    if isinstance(step, _Forward) and step.function.treats_samples_apart and shares_weights:
        # The mapped axis is just more samples.
        joined = {name: jax.lax.collapse(array, 0, 2) for name, array in stacked.items()}
        results = step.bind(operands | joined).values()
        batches = stacked["x"].shape[:2]
        return [a.reshape(*batches, *a.shape[1:]) for a in results], [0] * len(results)
    results = _Mapped(step, frozenset(mapped), size).bind(operands | stacked).values()
    return list(results), [0] * len(results)


ad.primitive_jvps[paired_p] = _jvp
ad.primitive_transposes[paired_p] = _transpose
batching.primitive_batchers[paired_p] = _batch
platform.implement(paired_p, fast=functools.partial(_in_order, "fast"), plain=plainly)
