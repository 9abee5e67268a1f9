import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import f1_score

import jaxcnn as jc
from tests.helpers import KEY, assert_same
from tests.training.common import linear, sweep

SEED_KEYS = np.stack([jax.random.key_data(jax.random.fold_in(KEY, seed)) for seed in range(3)])


def scripted(losses, order=None, **options):
    """A sweep in which a seed of the configuration `name` always has `losses[name][seed]`."""

    def init(key, x):
        return {"seed": (jax.random.key_data(key) == SEED_KEYS).all(1).argmax().astype(float)}

    def build(name):
        def forward(params, x):
            return jnp.full(len(x), jnp.array(losses[name])[params["seed"].astype(int)])

        return jc.layer(forward, init), optax.set_to_zero()

    space = [{"name": n, "seed": seed} for n in order or losses for seed in range(len(losses[n]))]
    return sweep(build, space, loss=lambda outputs, _: outputs, validation=None, **options)


def names(trials):
    return [f"{trial.config['name']}{trial.config['seed']}" for trial in trials]


def test_the_best_is_the_best_seed_of_the_best_mean():
    found = scripted({"lucky": [1.0, 9.0], "steady": [4.0, 3.0], "shaky": [0.5, np.inf]})
    assert names(found.ranking) == ["steady1", "steady0", "lucky0", "lucky1", "shaky0", "shaky1"]
    assert found.best is found.ranking[0]
    rows = [(row["config"]["name"], row["mean"], row["diverged"]) for row in found.over_seeds()]
    assert rows == [("steady", 3.5, 0), ("lucky", 5, 0), ("shaky", 0.5, 1)]


def test_halving_counts_a_diverged_seed_against_its_configuration():
    found = scripted({"shaky": [0.5, np.inf], "steady": [4.0, 3.0]}, halving=2)
    assert [trial.epochs for trial in found.trials] == [1, 0, 2, 2]
    assert names([found.best]) == ["steady1"]


def test_ties_do_not_depend_on_the_order_of_the_space():
    tied = {"a": [1.0], "b": [1.0], "c": [1.0]}
    sweeps = [scripted(tied, order, halving=3) for order in itertools.permutations(tied)]
    assert len({tuple(names(found.ranking)) for found in sweeps}) == 1
    assert all([trial.epochs for trial in found.ranking] == [2, 1, 1] for found in sweeps)


@pytest.mark.parametrize("rates", [[0.5, 0.7, 1.0], [1.0, 0.7, 0.5]])
def test_halving_breaks_a_tie_in_accuracy_as_the_ranking_does(rates):
    at_the_rung = sweep(linear, jc.grid(lr=rates), epochs=1)
    assert {trial.scores["val_accuracy"] for trial in at_the_rung.trials} == {1}
    assert at_the_rung.best.config == {"lr": 1.0}
    assert sweep(linear, jc.grid(lr=rates), halving=3).best.config == {"lr": 1.0}


def test_a_repeated_entry_is_one_trial_and_not_another_seed():
    epochs, space = [], [{"lr": 0.1}, {"lr": 0.01}, {"lr": 0.1}, {"lr": 0.1, "seed": 0}]
    found = sweep(linear, space, callback=epochs.append)
    assert found.trials[0] is found.trials[2] is found.trials[3]
    assert (len(epochs), len(found.ranking), len(found.records())) == (4, 2, 4)
    assert [row["seeds"] for row in found.over_seeds()] == [1, 1]


def test_close_settings_print_differently():
    found = sweep(linear, jc.grid(lr=[0.99999, 0.999999]))
    assert {line.split()[1] for line in str(found).splitlines()[2:]} == {"0.99999", "0.999999"}
    legend = jc.plot.curves(found).legends[0]
    assert len({text.get_text() for text in legend.get_texts()}) == 2


def test_halving_spends_nothing_on_stopped_trials():
    steps = []

    def watch(key, x, y):
        jax.debug.callback(lambda: steps.append(1))
        return x, y

    space, options = jc.grid(lr=np.geomspace(1e-3, 0.3, 9)), {"epochs": 5, "monitor": "val_loss"}
    found = sweep(linear, space, halving=3, augment=watch, **options)
    assert [trial.epochs for trial in found.ranking] == [5, 3, 3, 1, 1, 1, 1, 1, 1]
    assert [trial.status for trial in found.ranking] == ["completed"] + ["stopped"] * 8
    assert len(steps) == 4 * 17
    assert_same(found.best.params, sweep(linear, space, **options).best.params)


@pytest.mark.parametrize("group_size", [1, 3])
def test_f1_ranks_and_halves_where_accuracy_would_choose_the_majority_class(group_size):
    evidence = np.array([[0.0]] * 5 + [[2.0]] * 3 + [[2.0]] * 2, np.float32)
    labels = np.array([0] * 8 + [1] * 2)

    def build(threshold):
        def forward(params, x):
            return jnp.concatenate([0 * x, x - threshold], -1) * params["scale"]

        return jc.layer(forward, lambda key, x: {"scale": jnp.ones(())}), optax.set_to_zero()

    def search(**options):
        data, space = (evidence, labels), jc.grid(threshold=[3.0, 1.0, -1.0])
        options |= {"validation": data, "batch_size": 4, "halving": 3, "group_size": group_size}
        return sweep(build, space, data, metrics=[jc.metrics.f1()], **options)

    assert search().best.config == {"threshold": 3.0}
    found = search(monitor="val_f1")
    assert [(t.config["threshold"], t.epochs) for t in found.ranking] == [(1, 2), (3, 1), (-1, 1)]
    for trial in found.trials:
        expected = f1_score(labels, evidence[:, 0] > trial.config["threshold"], average="macro")
        assert trial.scores["val_f1"] == pytest.approx(expected)
