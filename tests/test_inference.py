import functools
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.training import compiled
from tests.compiles import counting_compiles
from tests.helpers import KEY, assert_close, blobs, linear_model

X, Y = DATA = blobs(10)
WEIGHTS = linear_model().init(KEY, X)
PAIR = np.float32([[0, 0], [1, 0]]), np.array([0, 1])


def smoothed(share):
    return functools.partial(jc.losses.cross_entropy, smoothing=share)


@pytest.mark.parametrize("wrap", [jc.serial, jc.remat, jc.frozen])
def test_a_layer_reads_todays_values(wrap):
    model, found = wrap(jc.elementwise(lambda x: x * factor)), []
    for factor in (1, 2, 1):  # noqa: B007
        found.append(jc.predict(model, {}, {}, PAIR[0])[1, 0])
    assert found == [1, 2, 1]


def test_a_metric_reads_todays_values():
    def above(outputs, targets):
        return outputs[:, 0] > threshold

    model, threshold, found = jc.identity(), np.zeros(1), []
    for threshold[0] in (-1, 0.5, 2):
        found.append(jc.evaluate(model, {}, {}, PAIR, metrics=[above])["above"])
    assert found == [1, 0.5, 0]


def test_a_losss_settings_count():
    weights = np.ones(2)
    loss = functools.partial(jc.losses.cross_entropy, weights=weights)
    each = np.log([2, 1 + np.e])
    for weights[1] in (1, 3):
        found = jc.evaluate(jc.identity(), {}, {}, PAIR, loss=loss)["loss"]
        assert_close(found, np.average(each, weights=weights))


def test_models_that_differ_in_one_setting_share_no_program():
    found = [jc.predict(jc.rescale(factor), {}, {}, PAIR[0])[1, 0] for factor in (2.0, 3.0)]
    assert found == [2, 3]


def own_model():
    return jc.serial(**linear_model().children, own=jc.elementwise(lambda x: 2 * x))


JOBS = {
    "predict": lambda model: jc.predict(model, *WEIGHTS, X, batch_size=4),
    "evaluate": lambda model: jc.evaluate(model, *WEIGHTS, DATA, loss=smoothed(0.1), batch_size=4),
    "evaluate with a metric": lambda model: jc.evaluate(
        model, *WEIGHTS, DATA, metrics=[lambda y, t: y[:, 0]], batch_size=4
    ),
    "fit": lambda model: jc.fit(model, optax.adam(0.1), DATA, key=KEY, validation=DATA),
}


@pytest.mark.parametrize("make_model", [linear_model, own_model])
@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_the_same_job_is_compiled_once(job, make_model):
    compiled.clear()
    with counting_compiles() as first:
        job(make_model())
    with counting_compiles() as second:
        job(make_model())
    assert first
    assert not second


@pytest.mark.parametrize(("make_model", "traced_again"), [(linear_model, False), (own_model, True)])
def test_only_a_users_code_is_traced_again(make_model, traced_again):
    traces = []

    def listen(event, *_, **__):
        traces.append("jaxpr_trace" in event)

    JOBS["evaluate"](make_model())
    model = make_model()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        JOBS["evaluate"](model)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert any(traces) == traced_again


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_fresh_losses_leak_nothing(monkeypatch):
    def mappings_after(shares):
        for share in shares:
            jc.evaluate(jc.identity(), {}, {}, PAIR, loss=smoothed(share))
        return len(Path("/proc/self/maps").read_text().splitlines())

    compiled.clear()
    start = mappings_after([0.1])
    same = mappings_after([0.1] * 20) - start
    kept = mappings_after([0.2, 0.3, 0.4, 0.5]) - start
    monkeypatch.setattr(compiled, "MAX_PROGRAMS", 2)
    dropped = mappings_after([0.6, 0.7, 0.8, 0.9]) - start
    assert max(same, dropped) < kept / 2


@pytest.mark.parametrize(
    "ending",
    [
        [jc.softmax(), jc.cast("float32")],
        [jc.serial(jc.sigmoid(), jc.dropout(0.1)), jc.flatten()],
        [jc.remat(jc.elementwise(jax.nn.softmax))],
    ],
    ids=range(3),
)
def test_probabilities_are_not_taken_for_logits(ending):
    with pytest.raises(ValueError, match="The model ends in"):
        jc.evaluate(jc.serial(*ending), {}, {}, PAIR)


def test_a_name_does_not_make_a_layer_a_softmax():
    named = jc.Layer(lambda key, x: ({}, {}), lambda p, s, x, mode: (x, {}), kind="softmax")
    assert jc.evaluate(named, {}, {}, PAIR)["accuracy"] == 0.5
    hidden = jc.serial(jc.sigmoid(), jc.dense(2))
    assert jc.evaluate(hidden, *hidden.init(KEY, PAIR[0]), PAIR)["loss"] > 0
