"""The `Layer` record, and the ways to make one from plain functions."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple, ParamSpec

import jax
from jax import Array

from jaxcnn.core.contract import checked_apply, checked_init, require_only, require_signature
from jaxcnn.core.errors import LayerError
from jaxcnn.core.fingerprint import fingerprint
from jaxcnn.core.made_by import MadeBy, same_but_for_children
from jaxcnn.core.mode import Mode, eval_mode
from jaxcnn.core.ops import Op
from jaxcnn.core.paths import layer_at, walk
from jaxcnn.core.printing import format_arguments, format_call, format_value
from jaxcnn.core.settings import require_flag
from jaxcnn.core.shapes import PyTree, abstract

Params = dict[str, Any]
State = dict[str, Any]
Init = Callable[[Array, PyTree], tuple[Params, State]]
Apply = Callable[[Params, State, PyTree, Mode], tuple[PyTree, State]]
#: A shape in which `None` stands for any size.
Sketch = tuple[int | None, ...]

P = ParamSpec("P")


@dataclass(frozen=True, eq=False, repr=False)
class Layer:
    """A pair of pure functions, which unpacks as `init, apply = layer`.

    `init(key, x)` returns `(params, state)` for inputs like `x`, which it sees as a tree of
    `jax.ShapeDtypeStruct`. `apply(params, state, x, mode)` returns `(y, state)`.

    `kind` and `settings` are for people: they give the layer's automatic name and how it prints.
    `op`, from `jc.ops`, says what the layer does. A copy with another `init` or `apply` is opaque.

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
    _: KW_ONLY
    #: For a wrapper: builds the same wrapper around another layer.
    rewrap: Callable[["Layer"], "Layer"] | None = None
    op: Op | None = None
    #: By path, such as `params/kernel`, as far as settings fix them. `None` if nothing is known.
    weight_shapes: Mapping[str, Sketch] | None = None
    #: For a layer that `with_weights` made: the same layer, drawing new ones.
    without_weights: "Layer | None" = None
    #: Whether `apply` also takes the values of `core/deferred.py`.
    fuses: bool | None = None
    #: Equal for layers that compute the same, so a program compiled for one serves the other.
    #: `None` if that may depend on anything else: a user's function, a list, a traced value.
    fingerprint: str | None = None
    #: Gives the arguments of the call that would build this layer, as text.
    arguments: Callable[[], list[str]] | None = None
    #: That call itself, for a model file. `None` for a layer that was put together by hand.
    made_by: MadeBy | None = None
    #: `dataclasses.replace` passes this on, which is how a copy knows its original.
    _origin: "_Origin | None" = None

    def __post_init__(self) -> None:
        assign = functools.partial(object.__setattr__, self)
        init, apply = self.init, self.apply
        if origin := self._origin:
            for name in _outdated_fields(self, origin.layer):
                assign(name, {} if name == "children" else None)
            init, apply = origin.unchecked(init), origin.unchecked(apply)
        require_signature(init, "init", "key, x")
        require_signature(apply, "apply", "params, state, x, mode")
        if not isinstance(self.op, Op | None):
            raise TypeError(f"op must be a value such as jc.ops.Pointwise(), but got {self.op!r}.")
        assign("_origin", _Origin(self, init, apply))
        assign("init", checked_init(init, self))
        assign("apply", checked_apply(apply, self))
        assign("settings", MappingProxyType(dict(self.settings)))
        assign("children", MappingProxyType(dict(self.children)))

    def __iter__(self) -> Iterator[Any]:
        return iter((self.init, self.apply))

    def __getitem__(self, path: str) -> "Layer":
        """The layer at `path`, such as `"body/stage_2"`."""
        return layer_at(self, path)

    def __contains__(self, path: object) -> bool:
        return any(path == known for known, _ in walk(self))

    def __repr__(self) -> str:
        named = [f"{name}={format_value(value)}" for name, value in self.settings.items()]
        return format_call(self.kind, self.arguments() if self.arguments else named)

    @property
    def core(self) -> "Layer":
        """This layer without its wrappers."""
        return self.wrapped.core if self.wrapped else self

    @property
    def unchecked_apply(self) -> Apply:
        """The function that this layer was given as its `apply`."""
        assert self._origin is not None
        return self._origin.apply


class _Origin(NamedTuple):
    """A layer, and the functions that it was given, before it put its checks around them."""

    layer: Layer
    init: Init
    apply: Apply

    def unchecked(self, fn: Any) -> Any:
        if fn is self.layer.init:
            return self.init
        return self.apply if fn is self.layer.apply else fn


#: The fields that make claims about a layer's functions.
_CLAIMS = (
    "children",
    "rebuild",
    "wrapped",
    "rewrap",
    "op",
    "weight_shapes",
    "without_weights",
    "fuses",
    "fingerprint",
    "made_by",
)


def _outdated_fields(copy: Layer, original: Layer) -> list[str]:
    """The claims that `copy` inherited, and that need not hold for it."""
    inherited = [name for name in _CLAIMS if getattr(copy, name) is getattr(original, name)]
    if copy.init is not original.init or copy.apply is not original.apply:
        return inherited
    return [] if len(inherited) == len(_CLAIMS) else ["fingerprint", "made_by"]


def amend(layer: Layer, **changes: Any) -> Layer:
    """A copy of `layer` that keeps its claims: the caller knows that they still hold."""
    origin = layer._origin
    assert origin is not None
    functions: dict[str, Any] = {"init": origin.init, "apply": origin.apply}
    return replace(layer, _origin=None, **functions | changes)


def factory(build: Callable[P, Layer]) -> Callable[P, Layer]:
    """Make a function's layers carry its name as their kind, and its arguments as settings.

    The layer must depend on nothing but those arguments. A model file stores them and the name, so
    code of your own can be saved if such a function made it. Give it to `load_model` in `layers`.

    Example:
        >>> @jc.factory
        ... def swish(beta=1.0):
        ...     return jc.elementwise(lambda x: x * jax.nn.sigmoid(beta * x))
        >>> jc.serial(swish(2.0)).children["swish_0"]
        swish(beta=2.0)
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
        built = as_layer(built)
        inner = {name: v.fingerprint for name, v in bound.arguments.items() if isinstance(v, Layer)}
        others = [value for name, value in bound.arguments.items() if name not in inner]
        return _credited(
            built,
            MadeBy(recorded, bound.arguments, result=built),
            functools.partial(format_arguments, signature, bound.arguments),
            fingerprint(recorded, *others, inner=inner),
        )

    return recorded


def _credited(
    layer: Layer, made_by: MadeBy, arguments: Callable[[], list[str]], digest: str | None = None
) -> Layer:
    """`layer` as the work of a factory. It stays so when the layers inside it are replaced."""
    result, rebuild, rewrap = made_by.result, layer.rebuild, layer.rewrap
    assert result is not None

    def again(other: Layer) -> Layer:
        if same_but_for_children(other, result):
            return _credited(other, made_by, arguments)
        return other

    def with_replaced_children() -> list[str]:
        before = {name: repr(child) for name, child in result.children.items()}
        after = {name: repr(child) for name, child in layer.children.items()}
        return arguments() + [f"{n}={text}" for n, text in after.items() if text != before[n]]

    return amend(
        layer,
        kind=made_by.function.__name__,
        settings=made_by.settings,
        arguments=arguments if layer is result else with_replaced_children,
        fingerprint=digest,
        made_by=made_by,
        rebuild=rebuild and (lambda children: again(rebuild(children))),
        rewrap=rewrap and (lambda inner: again(rewrap(inner))),
        without_weights=layer.without_weights and again(layer.without_weights),
    )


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


def as_layer(candidate: Any) -> Layer:
    """`candidate`, a layer or a bare `(init, apply)` pair, as a `Layer`."""
    if isinstance(candidate, Layer):
        return candidate
    if is_pair(candidate):
        return Layer(*candidate)
    if is_factory(candidate):
        parameters = inspect.signature(candidate).parameters.values()
        needed = ", ".join(p.name for p in parameters if p.default is p.empty)
        prefix = "jc.models" if candidate.__module__.startswith("jaxcnn.models.") else "jc"
        fix = f"Call it: {prefix}.{candidate.__name__}({needed})."
    elif callable(candidate):
        fix = f"Wrap the function: jc.elementwise({format_value(candidate)})."
    elif isinstance(candidate, list | tuple):
        fix = "Unpack a list of layers: jc.serial(*layers)."
    else:
        fix = "Layers come from calls such as jc.dense(10)."
    raise TypeError(f"Expected a layer, but got {format_value(candidate):.80}. {fix}")


def is_pair(candidate: Any) -> bool:
    """Whether `candidate` is a bare `(init, apply)`."""
    return isinstance(candidate, tuple) and len(candidate) == 2 and all(map(callable, candidate))


def is_factory(candidate: Any) -> bool:
    """Whether `candidate` is a function that makes layers, such as `jc.relu`."""
    return inspect.isfunction(candidate) and candidate.__annotations__.get("return") is Layer


def afresh(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` as a new function. JAX reuses an old one's trace, though what it reads has changed."""
    return lambda *args: fn(*args)


def output_shape(layer: Layer, params: Params, state: State, x: PyTree) -> PyTree:
    """What `layer` gives for inputs like `x`, as shapes and dtypes. Nothing is computed."""
    mode = jax.eval_shape(_any_eval_mode)
    return jax.eval_shape(afresh(layer.apply), params, state, abstract(x), mode)[0]


def init_shapes(layer: Layer, x: PyTree) -> tuple[Params, State]:
    """The `(params, state)` of `layer`, as shapes and dtypes. Nothing is allocated."""
    return jax.eval_shape(afresh(layer.init), jax.eval_shape(_any_eval_mode).key, abstract(x))


def _any_eval_mode() -> Mode:
    return eval_mode(jax.random.key(0))
