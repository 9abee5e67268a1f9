"""Which jobs `resume=True` takes for the same."""

import functools
import itertools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import PIL.Image
import pytest

import jaxcnn as jc
from jaxcnn.io import files
from jaxcnn.training import digests
from tests.helpers import KEY, assert_same, jiggled, linear_model
from tests.training.common import HELD_OUT, X, Y, fit


def model(gain=1.0, rate=0.1, noise=0.1, activation=jc.relu, wrap=lambda layer: layer, **dense):
    def apply(params, state, x, mode):
        return x + noise * jax.random.normal(mode.key, x.shape) if mode.training else x, {}

    return jc.serial(
        linear_model(4),
        jc.elementwise(lambda y: gain * y),
        jc.Layer(lambda key, x: ({}, {}), apply),
        drop=wrap(jc.dropout(rate)),
        activation=activation(),
        head=jc.dense(3, **dense),
    )


def optimizer(rate=0.01, boundary=5000, clip=1.0, patience=10, **adamw):
    schedule = optax.piecewise_constant_schedule(rate, {boundary: 0.5})
    plateau = optax.contrib.reduce_on_plateau(patience=patience)
    return optax.chain(optax.clip_by_global_norm(clip), optax.adamw(schedule, **adamw), plateau)


def brighter(amount):
    return lambda key, x, y: (x + amount * jax.random.uniform(key), y)


def mirror_sometimes(chance):
    return lambda key, x, y: (jnp.where(jax.random.bernoulli(key, chance), x[:, ::-1], x), y)


def above(threshold):
    return {"above": lambda outputs, targets: outputs.max(-1) > threshold}


def with_one_changed(array):
    return np.concatenate([array[:-1], array[-2:-1]])


def job():
    return {"model": linear_model(), "validation": HELD_OUT, "patience": 3}


WEIGHTS = linear_model().init(KEY, X)
CROSS_ENTROPY = functools.partial(functools.partial, jc.losses.cross_entropy)

#: The fact that is to be named, with the options before and after.
OTHER_JOBS = {
    "learning rate": ("optimizer", {"optimizer": optimizer()}, {"optimizer": optimizer(0.0101)}),
    "late boundary": (
        "optimizer",
        {"optimizer": optimizer()},
        {"optimizer": optimizer(boundary=5001)},
    ),
    "clipping": ("optimizer", {"optimizer": optimizer()}, {"optimizer": optimizer(clip=2.0)}),
    "b2": ("optimizer", {"optimizer": optimizer()}, {"optimizer": optimizer(b2=0.9999)}),
    "weight decay": (
        "optimizer",
        {"optimizer": optimizer()},
        {"optimizer": optimizer(weight_decay=1e-5)},
    ),
    "plateau": ("optimizer", {"optimizer": optimizer()}, {"optimizer": optimizer(patience=11)}),
    "input": ("data's digest", {}, {"data": (with_one_changed(X), Y)}),
    "label": ("data's digest", {}, {"data": (X, with_one_changed(Y))}),
    "validation": ("validation's digest", {}, {"validation": (X[:20], Y[:20])}),
    "batch size": ("batch", {}, {"batch_size": 8}),
    "steps": ("steps_per_epoch", {}, {"steps_per_epoch": 2}),
    "smoothing": ("loss", {}, {"loss": CROSS_ENTROPY(smoothing=0.01)}),
    "class weight": ("loss", {}, {"loss": CROSS_ENTROPY(weights=[1, 1, 2])}),
    "metric": ("metric above", {"metrics": above(1)}, {"metrics": above(2)}),
    "added augment": ("augmentation", {}, {"augment": brighter(5)}),
    "augment": ("augmentation", {"augment": brighter(5)}, {"augment": brighter(6)}),
    "chance of augment": (
        "augmentation",
        {"augment": mirror_sometimes(0.5), "steps_per_epoch": 1},
        {"augment": mirror_sometimes(0.52), "steps_per_epoch": 1},
    ),
    "ema": ("ema", {"ema": 0.9}, {"ema": 0.91}),
    "monitor": ("early stopping", {}, {"monitor": "val_accuracy"}),
    "maximize": ("maximize", {}, {"maximize": True}),
    "params": ("initialisation", {}, dict(zip(("params", "state"), jiggled(WEIGHTS), strict=True))),
    "with_weights": (
        "initialisation",
        {},
        {"model": jc.with_weights(linear_model(), *jiggled(WEIGHTS))},
    ),
    "closure": ("model", {"model": model()}, {"model": model(gain=1.1)}),
    "training only": ("model", {"model": model()}, {"model": model(noise=0.2)}),
    "initialiser": (
        "initialisation",
        {"model": model()},
        {"model": model(bias_init=jax.nn.initializers.ones)},
    ),
}
OTHER_RUNS = {
    "key": ("key", {}, {"key": jax.random.key(1)}),
    "width": ("features", {}, {"model": linear_model(4)}),
    "layers": ("layers", {}, {"model": model()}),
    "setting": ("rate", {"model": model()}, {"model": model(rate=0.11)}),
    "layer": ("'activation'", {"model": model()}, {"model": model(activation=jc.gelu)}),
    "frozen": ("frozen", {"model": model()}, {"model": model(wrap=jc.frozen)}),
    "optimizer's state": ("optimizer", {}, {"optimizer": optax.sgd(0.1, 0.9)}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a run with some options, which is trained only once."""
    folders = {}

    def folder(options):
        name = tuple(options)
        if name not in folders:
            folders[name] = tmp_path_factory.mktemp("run")
            fit(checkpoint=folders[name], **job() | options)
        return folders[name]

    return folder


@pytest.mark.parametrize("name", OTHER_JOBS | OTHER_RUNS)
def test_another_job_is_refused(name, saved):
    fact, before, after = (OTHER_JOBS | OTHER_RUNS)[name]
    file = saved(before) / "run-0000.safetensors"
    content, resume = file.read_bytes(), "changed" if name in OTHER_RUNS else True
    with pytest.raises(ValueError, match=f"Cannot resume .*, which .*{fact}") as caught:
        fit(checkpoint=file.parent, resume=resume, epochs=2, **job() | after)
    assert file.read_bytes() == content
    assert not hasattr(caught.value, "run")


def test_the_same_job_resumes_however_it_is_written(saved, tmp_path):
    def renamed(outputs, targets):
        return optax.softmax_cross_entropy_with_integer_labels(outputs, targets)

    np.save(tmp_path / "x.npy", X)
    options = {
        "model": jc.remat(model(wrap=jc.remat)),
        "optimizer": optax.chain(optax.identity(), optax.scale(-0.1)),
        "data": (np.load(tmp_path / "x.npy", mmap_mode="r"), Y.tolist()),
        "loss": renamed,
        "metrics": [jc.losses.accuracy],
        "monitor": "val_loss",
        "key": jax.random.PRNGKey(0),
    }
    folder = shutil.copytree(saved({"model": model()}), tmp_path / "run")
    assert fit(checkpoint=folder, resume=True, epochs=2, **job() | options).epochs == 2


def test_another_releases_rounding_and_facts_do_not_matter(saved, tmp_path):
    arrays, details = files.read(saved({"model": model()}) / "run-0000.safetensors")
    identity = details["identity"] | {"a fact that was dropped": "1"}
    del identity["setting use_bias of layer 'head'"]
    for name in ("optimizer", "loss", "model", "initialisation"):
        identity[name] = [[*row[:2], *(1.00001 * np.array(row[2:]))] for row in identity[name]]
    del details["version"], details["kind"]
    files.write(
        tmp_path / "run-0000.safetensors", "checkpoint", arrays, **details | {"identity": identity}
    )
    assert fit(checkpoint=tmp_path, resume=True, **job() | {"model": model()}).epochs == 1


def test_an_optimizer_that_holds_arrays_of_the_real_shapes(tmp_path):
    def pruned(kept):
        mask = {"dense_0": {"kernel": jnp.tri(36, 3, kept), "bias": jnp.ones(3)}}
        return optax.stateless(
            lambda updates, _: optax.tree.mul(updates, optax.tree.scale(-0.1, mask))
        )

    for epochs in (1, 2):
        fit(optimizer=pruned(0), checkpoint=tmp_path, resume=True, epochs=epochs)
    with pytest.raises(ValueError, match="its optimizer"):
        fit(optimizer=pruned(-20), checkpoint=tmp_path, resume=True, epochs=3)


def test_functions_that_call_back_to_python_and_trees_of_outputs(tmp_path):
    def mirror(key, x, y):
        return jax.pure_callback(lambda x: x[:, ::-1], jax.ShapeDtypeStruct(x.shape, x.dtype), x), y

    def rate(step):
        jax.debug.callback(lambda step: None, step)
        return 0.1

    def loss(outputs, targets):
        return jc.losses.cross_entropy(outputs["logits"], targets["label"]) + outputs["size"]

    head = jc.layer(lambda params, y: {"logits": y, "size": (y**2).mean()})
    options = {"model": jc.serial(linear_model(), head), "data": (X, {"label": Y}), "loss": loss}
    options |= {"optimizer": optax.sgd(rate), "augment": mirror, "checkpoint": tmp_path}
    assert [fit(epochs=epochs, resume=True, **options).epochs for epochs in (1, 2)] == [1, 2]


class Loader:
    """Like PyTorch's, it draws from `dataset` in an order that no seed fixes."""

    passes = itertools.count()

    def __init__(self, rows):
        self.dataset, self.sampler = list(zip(X[rows], Y[rows], strict=True)), range(32)

    def __iter__(self):
        order = np.random.default_rng(next(self.passes)).permutation(32)
        for rows in order.reshape(2, 16):
            yield tuple(map(np.stack, zip(*(self.dataset[row] for row in rows), strict=True)))


class Ordered:
    """Like most folds of a cross-validation, it begins as the others do."""

    def __init__(self, rows):
        self.batches = [(X[:32], Y[:32]), (X[rows], Y[rows])]

    def __iter__(self):
        return iter(self.batches)


class Unseeded:
    def __init__(self, rows):
        self.loader = Loader(rows)

    def __iter__(self):
        return iter(self.loader)


@pytest.mark.parametrize(
    "stream",
    [Loader, Ordered, Unseeded, lambda rows: list(Ordered(rows))],
    ids=["loader", "ordered", "unseeded", "list"],
)
def test_a_stream_resumes_but_not_with_another_fold(stream, tmp_path):
    for epochs in (1, 2):
        fit(data=stream(slice(32)), checkpoint=tmp_path, resume=True, epochs=epochs)
        with pytest.raises(ValueError, match=r"its (sampled )?data's"):
            fit(data=stream(slice(32, 64)), checkpoint=tmp_path, resume=True, epochs=3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_pytorch_loader_resumes_but_not_with_another_subset(dtype, tmp_path):
    torch = pytest.importorskip("torch")
    data = torch.utils.data
    samples = data.TensorDataset(torch.tensor(X).to(getattr(torch, dtype)), torch.tensor(Y))

    def resume(first, epochs):
        loader = data.DataLoader(data.Subset(samples, first + torch.arange(32)), 16, shuffle=True)
        return fit(data=loader, checkpoint=tmp_path, resume=True, epochs=epochs)

    assert [resume(0, epochs).epochs for epochs in (1, 2)] == [1, 2]
    with pytest.raises(ValueError, match="data's subset"):
        resume(1, 3)


def test_knowing_a_stream_uses_up_none_of_it(tmp_path):
    class Once(Ordered):
        def __init__(self, rows):
            self.batches = iter(Ordered(rows))

    saved, plain = (fit(data=Once(slice(32, 64)), checkpoint=path) for path in (tmp_path, None))
    assert_same(saved.params, plain.params)


def test_a_folder_may_move_but_no_picture_may_change_class(tmp_path, monkeypatch):
    def resume(folder):
        stream = jc.data.image_folder(folder, 6, grey=True).stream(2, shuffle=False)
        return fit(data=stream, checkpoint=tmp_path / "run", resume=True)

    monkeypatch.setattr(digests, "_BATCHES_OF_A_STREAM", 1)
    for number, name in enumerate("aaabbb"):
        (tmp_path / "here" / name).mkdir(parents=True, exist_ok=True)
        PIL.Image.new("L", (6, 6), 40 * number).save(tmp_path / f"here/{name}/{number}.png")
    resume(tmp_path / "here")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert resume(moved).epochs == 1
    (moved / "a/2.png").rename(moved / "b/2.png")
    with pytest.raises(ValueError, match="list of files"):
        resume(moved)
