"""In a worker: is what the accelerator computes right? Products are at full precision here."""

import functools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxcnn as jc
from benchmarks.accelerator.parts import LAYER_BATCHES
from benchmarks.accelerator.timings import made_up
from tests.helpers import KEY, jiggled, normal
from tests.layers.catalogue import CATALOGUE

#: Of the largest value in an array. Training adds up the rounding of all its steps.
_LAYER_TOLERANCE, _TRAINING_TOLERANCE = 1e-4, 1e-3
_DATA, _HELD_OUT = made_up(256, (8, 8, 1), seed=0), made_up(100, (8, 8, 1), seed=1)


def machine(library: str, row: str, small: bool) -> dict:
    devices, versions = jax.devices(), f"JAX {jax.__version__}, jaxcnn {jc.__version__}"
    found = f"{len(devices)} × {devices[0].device_kind}, {versions}."
    if jax.default_backend() == "cpu":
        found += " **JAX found no accelerator, so this report is about the CPU.**"
    return {"found": found}


def layers(library: str, row: str, small: bool) -> dict:
    """Outputs in both modes, state and gradients, for every so-manyth layer of the catalogue."""
    names = list(CATALOGUE)[int(row.split()[-1]) - 1 :: LAYER_BATCHES]
    built = {name: CATALOGUE[name][0](0.3) for name in names}
    inputs = {name: normal(*CATALOGUE[name][1]) for name in names}

    def init(key):
        return {name: layer.init(key, inputs[name]) for name, layer in built.items()}

    def respond(weights, inputs):
        return {name: _response(built[name], *weights[name], inputs[name]) for name in names}

    cpu, (whole, split) = jax.devices("cpu")[0], _places_to_check()
    with jax.default_matmul_precision("highest"):
        with jax.default_device(cpu):
            weights = jiggled(jax.jit(init)(jax.device_put(KEY, cpu)))
            expected = jax.jit(respond)(*jax.device_put((weights, inputs), cpu))
        got = jax.jit(respond)(jax.device_put(weights, whole), jax.device_put(inputs, split))
    return _judged({name: _error(got[name], expected[name]) for name in names}, _LAYER_TOLERANCE)


def training(library: str, row: str, small: bool) -> dict:
    checks = {"learns": _learns, "resumes": _resumes, "streams": _streams, "sweeps": _sweeps}
    with jax.default_matmul_precision("highest"):
        return checks[row]()


def _places_to_check() -> tuple[object, object]:
    """For weights and for inputs. A batch that is split over CPUs gets an accelerator's forms."""
    if jax.default_backend() != "cpu":
        return jax.devices()[0], jax.devices()[0]
    mesh = Mesh(np.array(jax.devices()[:2]), ("batch",))
    return NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))


def _response(layer: jc.Layer, params, state, x):
    def loss(params, x):
        y, new_state = layer.apply(params, state, x, jc.train_mode(jax.random.key(0)))
        return jnp.sin(y).sum(), (y, new_state)

    evaluated, _ = layer.apply(params, state, x, jc.eval_mode())
    return evaluated, jax.grad(loss, (0, 1), has_aux=True)(params, x)


def _build(lr: float = 0.05):
    # Smooth, so that rounding cannot send two runs different ways.
    body = jc.conv(8, 3, use_bias=False), jc.batch_norm(), jc.tanh(), jc.avg_pool(2), jc.flatten()
    return jc.serial(jc.rescale(1 / 255), *body, jc.dropout(0.1), jc.dense(10)), optax.sgd(lr, 0.9)


def _options(**changes) -> dict:
    fixed = {"key": KEY, "data": _DATA, "validation": _HELD_OUT, "batch_size": 32, "epochs": 4}
    return fixed | {"verbose": False} | changes


def _outcome(run: jc.Run):
    return run.params, run.state, np.array(run.history["loss"]), np.array(run.history["val_loss"])


@functools.cache
def _unbroken() -> jc.Run:
    return jc.fit(*_build(), **_options())


def _learns() -> dict:
    run = _unbroken()
    guesses = jc.predict(_build()[0], run.params, run.state, _HELD_OUT[0]).argmax(-1)
    accuracy = (guesses == _HELD_OUT[1]).mean()
    found = {"found": f"accuracy {accuracy:.2f}, of which 0.9 is needed"}
    return found if accuracy >= 0.9 else found | {"skipped": "failed"}


def _resumes() -> dict:
    with tempfile.TemporaryDirectory() as folder:
        jc.fit(*_build(), **_options(epochs=2, checkpoint=folder))
        resumed = jc.fit(*_build(), **_options(checkpoint=folder, resume=True))
    error = _error(_outcome(resumed), _outcome(_unbroken()))
    return _judged({"against an unbroken run": error}, _TRAINING_TOLERANCE)


def _streams() -> dict:
    in_blocks = jc.fit(*_build(), **_options(memory=1))
    error = _error(_outcome(in_blocks), _outcome(_unbroken()))
    return _judged({"against data that stays on the device": error}, _TRAINING_TOLERANCE)


def _sweeps() -> dict:
    space = jc.grid(lr=[0.01, 0.05], seed=range(4))
    with tempfile.TemporaryDirectory() as folder:
        jc.sweep(_build, space, **_options(epochs=2, checkpoint=folder))
        trial = jc.sweep(_build, space, **_options(checkpoint=folder, resume=True)).trials[-1]
    alone = jc.fit(*_build(trial.config["lr"]), **_options(key=trial.key))
    error = _error(_outcome(trial), _outcome(alone))
    return _judged({"a resumed trial against its lone fit": error}, _TRAINING_TOLERANCE)


def _error(got, expected) -> float:
    """The largest difference in any array, relative to the largest value in it or to 1e-2."""
    pairs = zip(*(jax.tree.leaves(jax.device_get(tree)) for tree in (got, expected)), strict=True)
    return float(np.max([abs(a - b).max() / abs(b).max(initial=1e-2) for a, b in pairs]))


def _judged(errors: dict[str, float], tolerance: float) -> dict:
    wrong = [name for name, error in errors.items() if not error <= tolerance]
    texts = (
        f"{name} {error:.0e}{' **wrong**' if name in wrong else ''}"
        for name, error in errors.items()
    )
    found = {"found": f"differences of at most {tolerance:.0e} pass: {', '.join(texts)}"}
    return found | {"skipped": "failed"} if wrong else found
