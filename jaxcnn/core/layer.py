"""The `Layer` record, and the ways to make one from plain functions."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, ParamSpec

import jax
from jax import Array

from jaxcnn.core.errors import LayerError
from jaxcnn.core.mode import Mode, as_key, eval_mode
from jaxcnn.core.printing import format_arguments, format_call, format_value
from jaxcnn.core.settings import require_flag
from jaxcnn.core.shapes import PyTree, abstract, describe

Params = dict[str, Any]
State = dict[str, Any]
Init = Callable[[Array, PyTree], tuple[Params, State]]
Apply = Callable[[Params, State, PyTree, Mode], tuple[PyTree, State]]
P = ParamSpec("P")

WRONG_TREE = "Are params and state swapped, or from another model?"


@dataclass(frozen=True, eq=False, repr=False)
class Layer:
    """A pair of pure functions, which unpacks as `init, apply = layer`.

    `init(key, x)` returns `(params, state)` for inputs like `x`, which it sees as a tree of
    `jax.ShapeDtypeStruct`. `apply(params, state, x, mode)` returns `(y, state)`.

    Example:
        >>> counter = jc.Layer(
        ...     lambda key, x: ({}, {"calls": jnp.zeros(())}),
        ...     lambda params, state, x, mode: (x, {"calls": state["calls"] + mode.training}),
        ...     kind="counter",
        ... )
        >>> params, state = jc.serial(counter).init(jax.random.key(0), (1, 3))
        >>> list(state)
        ['counter_0']
    """

    init: Init
    apply: Apply
    kind: str = "layer"
    settings: Mapping[str, Any] = field(default_factory=dict)
    children: Mapping[str, "Layer"] = field(default_factory=dict)
    #: Builds the same layer around other children.
    rebuild: Callable[[Mapping[str, "Layer"]], "Layer"] | None = None
    #: For a wrapper such as `frozen`: the layer whose names and paths it keeps.
    wrapped: "Layer | None" = None
    #: A tiny and a huge input shape, which show the sizes of weights that settings alone fix.
    #: Empty for a layer with no weights, and `None` if nothing is known.
    probes: tuple[PyTree, ...] | None = None
    #: Gives the arguments of the call that would build this layer, as text.
    arguments: Callable[[], list[str]] | None = None

    def __post_init__(self) -> None:
        init, apply = map(_unchecked, self)
        _require_signatures(init, apply)
        assign = functools.partial(object.__setattr__, self)
        assign("init", _checked_init(init, self))
        assign("apply", _checked_apply(apply, self))
        assign("settings", MappingProxyType(dict(self.settings)))
        assign("children", MappingProxyType(dict(self.children)))

    def __iter__(self) -> Iterator[Any]:
        return iter((self.init, self.apply))

    def __repr__(self) -> str:
        named = [f"{name}={format_value(value)}" for name, value in self.settings.items()]
        return format_call(self.kind, self.arguments() if self.arguments else named)

    @property
    def core(self) -> "Layer":
        """This layer without its wrappers."""
        return self.wrapped.core if self.wrapped else self


def factory(build: Callable[P, Layer]) -> Callable[P, Layer]:
    """Make a function's layers carry its name as their kind, and its arguments as settings."""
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
        arguments = functools.partial(format_arguments, signature, bound.arguments)
        return replace(built, kind=build.__name__, settings=bound.arguments, arguments=arguments)

    return recorded


@factory
def layer(
    fn: Callable[[Params, PyTree], PyTree], init: Callable[[Array, PyTree], Params] | None = None
) -> Layer:
    """Make a layer from `fn(params, x)` and, if it has weights, `init(key, x)`, which gives a dict.

    Example:
        >>> gain = jc.layer(lambda p, x: p["g"] * x, lambda key, x: {"g": jnp.ones(x.shape[-1])})
        >>> gain.init(jax.random.key(0), (1, 2))
        ({'g': Array([1., 1.], dtype=float32)}, {})
    """
    _require_signature(fn, "fn", "params, x")
    if init is not None:
        _require_signature(init, "init", "key, x")

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        require_only("state", state, ())
        if init is None:
            require_only("params", params, ())
        return fn(params, x), {}

    if init is None:
        return Layer(lambda key, x: ({}, {}), apply, probes=())
    return Layer(lambda key, x: (init(key, x), {}), apply)


def as_layer(candidate: Any) -> Layer:
    """`candidate`, a layer or a bare `(init, apply)` pair, as a `Layer`."""
    if isinstance(candidate, Layer):
        return candidate
    if isinstance(candidate, tuple) and len(candidate) == 2 and all(map(callable, candidate)):
        return Layer(*candidate)
    if is_factory(candidate):
        parameters = inspect.signature(candidate).parameters.values()
        needed = ", ".join(p.name for p in parameters if p.default is p.empty)
        fix = f"Call it: jc.{candidate.__name__}({needed})."
    elif callable(candidate):
        fix = f"Wrap the function: jc.elementwise({format_value(candidate)})."
    elif isinstance(candidate, list | tuple):
        fix = "Unpack a list of layers: jc.serial(*layers)."
    else:
        fix = "Layers come from calls such as jc.dense(10)."
    raise TypeError(f"Expected a layer, but got {format_value(candidate):.80}. {fix}")


def is_factory(candidate: Any) -> bool:
    """Whether `candidate` is a function that makes layers, such as `jc.relu`."""
    return inspect.isfunction(candidate) and candidate.__annotations__.get("return") is Layer


def output_shape(layer: Layer, params: Params, state: State, x: PyTree) -> PyTree:
    """What `layer` gives for inputs like `x`, as shapes and dtypes. Nothing is computed."""
    mode = jax.eval_shape(_any_eval_mode)
    return jax.eval_shape(layer.apply, params, state, abstract(x), mode)[0]


def init_shapes(layer: Layer, x: PyTree) -> tuple[Params, State]:
    """The `(params, state)` of `layer`, as shapes and dtypes. Nothing is allocated."""
    return jax.eval_shape(layer.init, jax.eval_shape(_any_eval_mode).key, abstract(x))


def is_plain_tree(tree: Any) -> bool:
    """Whether `tree` is nested dicts of arrays, whose leaves paths can name and find again."""
    return isinstance(tree, dict) and all(
        isinstance(name, str)
        and name
        and "/" not in name
        and (hasattr(branch, "dtype") or isinstance(branch, int | float) or is_plain_tree(branch))
        for name, branch in tree.items()
    )


def require_only(tree_name: str, tree: Mapping[str, Any], names: Collection[str]) -> None:
    """Refuse entries that nothing would read: they mean that the tree is another model's."""
    extra = [name for name in tree if name not in names]
    if extra:
        raise LayerError(f"got {tree_name} with {extra}, which it has no use for. {WRONG_TREE}")


def _any_eval_mode() -> Mode:
    return eval_mode(jax.random.key(0))


def _require_signatures(init: Any, apply: Any) -> None:
    _require_signature(init, "init", "key, x")
    _require_signature(apply, "apply", "params, state, x, mode")


def _require_signature(fn: Any, name: str, parameters: str) -> None:
    try:
        inspect.signature(fn).bind(*parameters.split())
    except TypeError:
        got = f"one of {inspect.signature(fn)}" if callable(fn) else f"{fn!r:.60}"
        raise TypeError(
            f"A layer's {name} must be a function of ({parameters}), but got {got}. Pairs of "
            f"another shape, such as stax's, can be wrapped with jc.layer(fn, init)."
        ) from None


@contextlib.contextmanager
def _blaming(layer: Layer) -> Iterator[None]:
    try:
        yield
    except LayerError as error:
        if not error.layer:
            error.layer = layer.kind if layer.children or "\n" in repr(layer) else repr(layer)
        raise


def _unchecked(fn: Any) -> Any:
    """`fn` without our checks. A wrapper may inherit the mark by `functools.wraps`, and stays."""
    checked, unchecked = getattr(fn, "checks", (None, None))
    return unchecked if checked is fn else fn


def _checked_init(unchecked: Init, layer: Layer) -> Init:
    def init(key: Array, x: PyTree) -> tuple[Params, State]:
        with _blaming(layer):
            result = unchecked(as_key(key), abstract(x))
            if not (_is_pair(result) and all(map(is_plain_tree, result))):
                raise LayerError(
                    f"init must give params and state as dicts of arrays, such as "
                    f"{{'scale': array}}, with no '/' in a name, but gave {describe(result):.200}."
                )
        return result

    init.checks = (init, unchecked)  # type: ignore[attr-defined]
    return init


def _checked_apply(unchecked: Apply, layer: Layer) -> Apply:
    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        if not isinstance(mode, Mode):
            raise TypeError(
                f"The last argument of apply must be jc.train_mode(key) or jc.eval_mode(), "
                f"but got {type(mode).__name__}."
            )
        with _blaming(layer):
            if not (isinstance(params, Mapping) and isinstance(state, Mapping)):
                got = f"{type(params).__name__} and {type(state).__name__}"
                raise LayerError(f"needs params and state as dicts, but got {got}. {WRONG_TREE}")
            result = unchecked(params, state, x, mode)
            if not (_is_pair(result) and isinstance(result[1], dict)):
                raise LayerError(f"apply must give (y, state), but gave {describe(result):.200}.")
        return result

    apply.checks = (apply, unchecked)  # type: ignore[attr-defined]
    return apply


def _is_pair(result: Any) -> bool:
    return isinstance(result, tuple) and len(result) == 2
