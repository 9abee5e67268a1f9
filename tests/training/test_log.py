import jax
import numpy as np
import optax
import pytest

import jaxcnn as jc
from tests.helpers import KEY, linear_model
from tests.training.common import DATA, X, Y, fit, interrupt_after

SCHEDULED = optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.8, 0.0, 8))


def test_each_steps_loss_gradient_and_learning_rate_are_recorded():
    run = fit(optimizer=SCHEDULED, data=[DATA] * 4, epochs=2, log_every=1)
    assert list(run.steps) == ["step", "loss", "grad_norm", "learning_rate"]
    assert run.steps["step"] == list(range(1, 9))
    assert np.reshape(run.steps["loss"], (2, 4)).mean(1) == pytest.approx(run.history["loss"])
    assert run.steps["learning_rate"] == pytest.approx(np.linspace(0.8, 0.1, 8), rel=1e-5)

    model = linear_model()
    params, state = model.init(KEY, X)

    def loss(params):
        return jc.losses.cross_entropy(model.apply(params, state, X, jc.eval_mode())[0], Y).mean()

    norm = jax.jit(lambda params: optax.tree.norm(jax.grad(loss)(params)))(params)
    assert run.steps["grad_norm"][0] == pytest.approx(float(norm), rel=1e-5)

    drawn = {a.get_ylabel(): a for a in jc.plot.curves(run).axes if a.get_xlabel() == "step"}
    assert list(drawn) == list(run.steps)[1:]
    assert drawn["grad_norm"].lines[0].get_ydata().tolist() == run.steps["grad_norm"]


def test_the_log_counts_across_epochs_and_survives_a_resume(tmp_path):
    options = {"epochs": 3, "log_every": 3}
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path, callback=interrupt_after(1), **options)
    resumed, unbroken = fit(checkpoint=tmp_path, resume=True, **options), fit(**options)
    assert unbroken.steps["step"] == [3, 6, 9, 12]
    assert list(resumed.steps.items()) == list(unbroken.steps.items())
    assert jax.tree.structure(jc.load(tmp_path / "run-0000.safetensors")[0]) == jax.tree.structure(
        resumed.params
    )


def test_the_log_leads_up_to_a_divergence_and_drops_it_on_a_new_start(tmp_path):
    exploding = optax.sgd(lambda step: jax.numpy.where(step < 5, 0.1, np.inf))
    options = {"epochs": 2, "log_every": 1, "checkpoint": tmp_path}
    with pytest.raises(jc.DivergenceError) as caught:
        fit(optimizer=exploding, **options)
    lost = caught.value.run
    assert lost.steps["step"] == list(range(1, lost.diverged_at + 1))
    run = fit(optimizer=optax.sgd(lambda step: 0.1), resume="changed", **options)
    assert run.steps["step"] == list(range(1, 9))
    assert np.isfinite(run.steps["loss"]).all()
