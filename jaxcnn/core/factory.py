"""Functions that make layers."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec

from jax import Array

from jaxcnn.core.errors import LayerError
from jaxcnn.core.fingerprint import fingerprint
from jaxcnn.core.layer import Layer, Params, State, amend, require_only, require_signature
from jaxcnn.core.mode import Mode
from jaxcnn.core.ops import Op
from jaxcnn.core.printing import format_arguments
from jaxcnn.core.settings import require_flag
from jaxcnn.core.shapes import PyTree

P = ParamSpec("P")


def factory(build: Callable[P, Layer]) -> Callable[P, Layer]:
    """Make a function's layers carry its name as their kind, and its arguments as settings.

    The layer must depend on nothing but those arguments, since they make its fingerprint.
    """
    signature = inspect.signature(build)

    @functools.wraps(build)
    def recorded(*args: P.args, **kwargs: P.kwargs) -> Layer:
        try:
            built = build(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            for name, value in bound.arguments.items():
                if isinstance(signature.parameters[name].default, bool):
                    require_flag(name, value)
        except LayerError as error:
            error.layer = error.layer or build.__name__
            raise
        bound.apply_defaults()
        return amend(
            built,
            kind=build.__name__,
            settings=bound.arguments,
            arguments=functools.partial(format_arguments, signature, bound.arguments),
            fingerprint=fingerprint(recorded, *bound.arguments.values()),
        )

    return recorded


@factory
def layer(
    fn: Callable[[Params, PyTree], PyTree],
    init: Callable[[Array, PyTree], Params] | None = None,
    *,
    op: Op | None = None,
) -> Layer:
    """Make a layer from `fn(params, x)` and, if it has weights, `init(key, x)`, which gives a dict.

    `op`, from `jc.ops`, says what it does.

    Example:
        >>> gain = jc.layer(lambda p, x: p["g"] * x, lambda key, x: {"g": jnp.ones(x.shape[-1])})
        >>> gain.init(jax.random.key(0), (1, 2))
        ({'g': Array([1., 1.], dtype=float32)}, {})
    """
    require_signature(fn, "fn", "params, x")
    if init is not None:
        require_signature(init, "init", "key, x")

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        require_only("state", state, ())
        if init is None:
            require_only("params", params, ())
        return fn(params, x), {}

    if init is None:
        return Layer(lambda key, x: ({}, {}), apply, op=op, weight_shapes={})
    return Layer(lambda key, x: (init(key, x), {}), apply, op=op)
