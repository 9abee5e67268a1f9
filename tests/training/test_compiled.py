import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcnn.training import compiled
from jaxcnn.training.traces import with_numbers_as_arguments
from tests.compiles import counting_compiles

X = np.float32([1, 2, 3, 4])
# Large enough for JAX to keep it beside the program, and not inside it.
LONG = 1000


def once(fn, *args, **options):
    return compiled.jit(fn, **options)(*args or (X,))


def with_slope(slope):
    @jax.custom_vjp
    def identity(x):
        return x

    identity.defvjp(lambda x: (x, None), lambda _, g: (g * slope,))
    return jax.grad(lambda x: identity(x).sum())


def with_callback(fn):
    return lambda x: jax.pure_callback(fn, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


#: Each makes a new function from a number.
FAMILIES = {
    "number": lambda n: lambda x: jax.nn.relu(x) * n,
    "sign of zero": lambda n: lambda x: jnp.copysign(x, 0.0 if n == 2 else -0.0),
    "setting": lambda n: lambda x: x**n,
    "wiring": lambda n: lambda x: [x, -x, x, -x][n] - x,
    "NumPy array": lambda n: (
        lambda x: x * np.where(np.arange(LONG) == 500, n, 1).astype("f4")[500:504]
    ),
    "long array": lambda n: lambda x: (x[:, None] * np.where(np.arange(LONG) == 500, n, 0)).sum(1),
    "key": lambda n: functools.partial(lambda k, x: jax.random.bits(k), jax.random.key(n)),
    "loop body": lambda n: lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y * n, x),
    "branch": lambda n: lambda x: jax.lax.cond(x[0] > 0, lambda: x * n, lambda: x),
    "inner jit": lambda n: jax.jit(lambda x: x * (X + n)),
    "remat": lambda n: jax.grad(lambda x: jax.checkpoint(lambda y: jnp.sin(y * n))(x).sum()),
    "derivative rule": with_slope,
    "output names": lambda n: lambda x: {str(n): x},
}


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_program_is_reused_exactly_when_the_trace_is_the_same(family):
    compiled.clear()
    for n, expected_compiles in [(2, 1), (3, 1), (2, 0)]:
        fn = family(n)
        expected = jax.device_get(fn(X))
        with counting_compiles() as compiles:
            np.testing.assert_equal(jax.device_get(once(fn)), expected)
        assert len(compiles) == expected_compiles


def test_one_function_gives_todays_values():
    weights, shift = np.ones(LONG, np.float32), 0

    def fn(x):
        return (x[0] * weights).sum() + shift

    assert once(fn) == LONG
    shift = 1
    assert once(fn) == LONG + 1
    weights[500] = 2
    assert once(fn) == LONG + 2
    # The first array has changed since the program for these values was compiled.
    weights = np.ones(LONG, np.float32)
    assert once(fn) == LONG + 1


USES = {
    "plain": lambda x, weights: x * weights,
    "in a loop": lambda x, weights: jax.lax.fori_loop(0, 1, lambda _, y: y * weights, x),
    "in remat": lambda x, weights: jax.checkpoint(lambda y: y * weights)(x),
    "in a derivative rule": lambda x, weights: with_slope(weights)(x),
    "in a new jit": lambda x, weights: jax.jit(lambda y: y * weights)(x),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize(("shape", "dtype"), [((), "f8"), ((2,), "i8"), ((LONG,), "f8")], ids=str)
def test_a_64_bit_array_that_is_changed_in_place(use, shape, dtype):
    weights, ones = np.zeros(shape, dtype), np.ones(shape, np.float32)
    for value in (1, 2):
        weights[...] = value
        assert once(lambda x: use(x, weights), ones).max() == value


def test_a_program_outlives_the_arrays_that_it_was_compiled_with():
    for _ in range(2):
        weights = jnp.ones(LONG)
        assert once(lambda x, weights=weights: (x[0] * weights).sum()) == LONG
        weights.delete()


def test_callbacks_are_told_apart():
    assert once(with_callback(np.negative))[1] == -2
    assert once(with_callback(np.square))[1] == 4
    for seen in ([], []):
        once(lambda x, seen=seen: jax.debug.callback(seen.append, x[0]))
        jax.effects_barrier()
        assert seen == [1]


def test_each_reference_is_written_to():
    for counter in (jax.new_ref(jnp.zeros(4)), jax.new_ref(jnp.zeros(4))):
        once(lambda x, counter=counter: jax.ref.addupdate(counter, ..., x))
        assert counter[...].tolist() == X.tolist()


def test_an_identity_spares_the_trace():
    traces = []

    def double(x):
        traces.append(x.shape)
        return 2 * x

    for x in (X, X + 1, X[:2]):
        assert once(double, x, identity="double").tolist() == (2 * x).tolist()
    assert traces == [(4,), (2,)]


@pytest.mark.parametrize("identity", [None, "square"])
def test_settings_of_jax_count(identity):
    def square(x):
        return x * x

    wide, other = X.astype(np.float64), jax.devices()[1]
    assert once(square, wide, identity=identity).dtype == np.float32
    with jax.enable_x64():
        assert once(square, wide, identity=identity).dtype == np.float64
    with jax.default_device(other):
        assert once(square, identity=identity).devices() == {other}
    with counting_compiles() as compiles, jax.default_matmul_precision("bfloat16"):
        once(square, identity=identity)
    assert len(compiles) == 1


def test_shardings_and_donation_count():
    split = NamedSharding(Mesh(jax.devices(), "batch"), PartitionSpec("batch"))
    negate = compiled.jit(jnp.negative)
    assert len(negate(X).devices()) == 1
    assert negate(jax.device_put(X, split)).sharding == split
    assert negate(jax.device_put(X, jax.devices()[2])).devices() == {jax.devices()[2]}
    assert once(jnp.negative, out_shardings=split).sharding == split
    given, kept = jnp.array(X), jnp.array(X)
    once(jnp.negative, given, donate_argnums=0)
    once(jnp.negative, kept)
    assert (given.is_deleted(), kept.is_deleted()) == (True, False)


def test_debugging_sees_values():
    with jax.disable_jit():
        assert once(lambda x: float(x[1])) == 2


@pytest.mark.parametrize("limit", ["MAX_PROGRAMS", "MAX_OPERATIONS"])
def test_the_program_used_longest_ago_is_dropped(limit, monkeypatch):
    monkeypatch.setattr(compiled, limit, 2)
    compiled.clear()
    counts = []
    for fn in (jax.lax.sin, jax.lax.cos, jax.lax.sin, jax.lax.exp, jax.lax.sin, jax.lax.cos):
        with counting_compiles() as compiles:
            once(fn)
        counts.append(len(compiles))
    assert counts == [1, 1, 0, 1, 0, 1]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_dropped_programs_free_their_mappings(monkeypatch):
    def mappings_after(numbers):
        for n in numbers:
            once(lambda x, n=n: jnp.sin(x * n))
        return len(Path("/proc/self/maps").read_text().splitlines())

    compiled.clear()
    empty = mappings_after([0])
    growth = mappings_after(range(1, 11)) - empty
    monkeypatch.setattr(compiled, "MAX_PROGRAMS", 1)
    assert growth >= 10
    assert mappings_after(range(11, 21)) - empty < growth / 2


def test_no_function_is_kept_alive():
    def fn(x):
        return jax.nn.relu(x) + 17

    once(fn)
    alive = weakref.ref(fn)
    del fn
    gc.collect()
    assert alive() is None


def test_threads_share_the_cache(monkeypatch):
    monkeypatch.setattr(compiled, "MAX_PROGRAMS", 2)
    factors = [1, 2, 3] * 8
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: once(lambda x: x[0] * n).item(), factors)) == factors


def test_functions_that_differ_only_in_numbers_share_a_program():
    def run(gain, row):
        program, values = with_numbers_as_arguments(lambda: {"y": jnp.exp(jnp.add(row, 2)) * gain})
        return compiled.jit(program)(values)["y"].tolist()

    assert run(3.0, np.float32([-2, -2])) == [3, 3]
    with counting_compiles() as compiles:
        assert run(5.0, np.float32([-2, -np.inf])) == [5, 0]
    assert not compiles
