"""A description that `save` did not write gets a ValueError, quickly and in little memory."""

import copy
import functools

import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcnn as jc
from jaxcnn.io import files
from jaxcnn.saving import limits, names, reader
from tests.helpers import KEY, ROOT
from tests.test_fuzz import capped, fuzz, json_values

RELU = {"kind": "relu", "settings": {}}


def serial(*nodes):
    return {"kind": "serial", "settings": {}, "children": {f"n{i}": n for i, n in enumerate(nodes)}}


def nested(depth, wrap, start):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), start)


def load(folder, model, arrays=(), **details):
    files.write(folder / "model", "weights", dict(arrays), model=model, **details)
    return jc.load_model(folder / "model")


@pytest.mark.parametrize(
    "node",
    [
        {"kind": "save", "settings": {"path": "made"}},
        {"kind": "pretrained", "settings": {"name": "made"}},
        {"kind": "this.s", "settings": {}},
        {"factory": "relu", "settings": {}, "replaced": {}},
        {"kind": "elementwise", "settings": {"fn": {"function": "jax.numpy.save"}}},
        {"kind": "elementwise", "settings": {"fn": {"function": "builtins.print"}}},
        {"kind": "cast", "settings": {"dtype": {"dtype": "object"}}},
        {"kind": "cast", "settings": {"dtype": {"record": "pathlib.Path", "settings": {}}}},
    ],
)
def test_only_listed_names_are_built(tmp_path, node):
    with pytest.raises(ValueError, match=r"at 'n0'.*(does not have|not jaxcnn's)"):
        load(tmp_path, serial(node))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (serial(*[RELU] * limits.MOST_LAYERS), "10,000 layers"),
        (nested(101, serial, RELU), "nested"),
        ({"kind": "pad", "settings": {"padding": nested(300, lambda x: [x], 1)}}, "nested"),
        ({"kind": "pad", "settings": {"padding": [0] * limits.MOST_VALUES}}, "500,000 settings"),
        ({"kind": "btt_dense", "settings": {"features": 2**89 - 1}}, "size above"),
        ({"kind": "select", "settings": {"index": "a" * 1001}}, "1,000 letters"),
    ],
    ids=["count", "depth", "lists", "values", "size", "text"],
)
def test_an_absurd_file_is_refused_before_anything_is_built(tmp_path, monkeypatch, node, message):
    monkeypatch.delattr(reader.Reader, "layer")
    with pytest.raises(ValueError, match=message):
        load(tmp_path, node)


@pytest.mark.parametrize(("wrap", "most"), [(jc.serial, 98), (jc.remat, 65)])
def test_what_save_accepts_loads(tmp_path, wrap, most):
    jc.save(tmp_path / "model", {}, {}, model=nested(most, wrap, jc.relu()))
    assert jc.load_model(tmp_path / "model").model.kind == wrap.__name__
    for depth in (most + 1, 600):
        with pytest.raises(ValueError, match="nest"):
            jc.save(tmp_path / "model", {}, {}, model=nested(depth, wrap, jc.relu()))


@pytest.mark.parametrize(
    "arrays",
    [
        {},
        {"params/kernel": jnp.ones((1, 3))},
        {"state/kernel": jnp.ones((1, 2))},
        {"params/kernel": jnp.ones((1, 2)), "params/kernel/more": jnp.ones(1)},
        {"params" + "/a" * 5000: jnp.ones(1)},
    ],
)
def test_weights_must_fit_the_description(tmp_path, arrays):
    dense = {"kind": "dense", "settings": {"features": 2, "use_bias": False}}
    assert load(tmp_path, dense, {"params/kernel": jnp.ones((1, 2))}).model.init(KEY, (1, 1))[0]
    with pytest.raises(ValueError, match=r"do not fit|damaged"):
        load(tmp_path, dense, arrays)


@functools.cache
def whole():
    """The committed file's arrays and details, and the way to each value in the latter."""
    arrays, details = files.read(ROOT / "tests/fixtures/version-2/model.safetensors")
    details = {name: details[name] for name in ("model", "classes", "preprocess")}

    def places(node, way):
        yield way
        if isinstance(node, dict | list):
            for step in node if isinstance(node, dict) else range(len(node)):
                yield from places(node[step], (*way, step))

    return arrays, details, list(places(details, ()))[1:]


def at(node, way):
    return functools.reduce(lambda inner, step: inner[step], way, node)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


words = st.sampled_from([*names.LAYERS, *names.FUNCTIONS, *names.DTYPES, "settings/0", "", "/"])
others = st.integers(0, 9999).map(lambda n: at(whole()[1], whole()[2][n % len(whole()[2])]))


@settings(fuzz, max_examples=60)
@given(st.randoms(), st.lists(json_values | words | others | st.just(...), min_size=1, max_size=2))
def test_fuzzed_descriptions(folder, random, values):
    arrays, details, places = whole()
    details = copy.deepcopy(details)
    # The longest way first, so that each still leads somewhere.
    ways = sorted(random.sample(places, len(values)), key=len, reverse=True)
    for (*way, last), value in zip(ways, values, strict=True):
        parent = at(details, way)
        if value is not ...:
            parent[last] = value
        elif isinstance(parent, dict):
            del parent[last]
    files.write(folder / "model", "weights", arrays, **details)
    with capped():
        saved = jc.load_model(folder / "model")
        assert repr(saved.model).startswith(saved.model.kind)
