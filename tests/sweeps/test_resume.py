import dataclasses

import numpy as np
import optax
import pytest

import jaxcnn as jc
from tests.helpers import assert_close, assert_same, linear_model
from tests.training.common import fit, linear, outcome, sweep


@pytest.fixture
def resume(tmp_path):
    """Sweeps in one folder, and gives the result and the settings of each epoch that it trained."""

    def resumed(build, space, **options):
        trained = []
        options = {"checkpoint": tmp_path, "resume": True, **options}
        return sweep(
            build, space, callback=lambda run: trained.append(run.config), **options
        ), trained

    return resumed


def test_a_finished_sweep_trains_only_the_trials_that_are_new(resume):
    first, _ = resume(linear, jc.grid(lr=[0.1, np.inf, 0.01]))
    space = [{"lr": 0.01, "seed": 1}, {"seed": 0, "lr": 0.01}, {"lr": np.inf}, {"lr": 0.3}]
    found, trained = resume(linear, space)
    assert trained == [space[0], space[0], space[3], space[3]]
    assert_same(outcome(found.trials[1]), outcome(first.trials[2]))
    for trial, fresh in zip(found.trials, sweep(linear, space).trials, strict=True):
        assert trial.status == fresh.status
        assert_close(outcome(trial), outcome(fresh))
    assert resume(linear, [{"lr": 0.1}])[1] == []


def test_halving_over_a_larger_space_chooses_as_a_fresh_sweep_does(resume):
    options, space = {"epochs": 3, "halving": 2}, jc.grid(lr=[0.001, 0.003, 0.03, 0.3])
    resume(linear, space[:2], **options)
    found, trained = resume(linear, space, **options)
    assert {config["lr"] for config in trained} == {0.03, 0.3}
    assert [trial.status for trial in found.trials] == [
        "stopped",
        "completed",
        "stopped",
        "completed",
    ]
    assert_same(outcome(found.best), outcome(sweep(linear, space, **options).best))


@dataclasses.dataclass(frozen=True)
class Choice:
    make: object


@pytest.mark.parametrize(
    "holder", [lambda fn: fn, Choice, lambda fn: {"make": fn}], ids=["bare", "dataclass", "dict"]
)
def test_settings_that_hold_functions_are_known_again(holder, resume):
    def build(choice):
        make = choice["make"] if isinstance(choice, dict) else getattr(choice, "make", choice)
        return linear_model(), make()

    def space(*rates):
        return jc.grid(choice=[holder(lambda rate=rate: optax.sgd(rate)) for rate in rates])

    first, _ = resume(build, kept := space(0.1, 0.01), epochs=1)
    found, trained = resume(build, more := space(0.3, 0.01, 0.1), epochs=1)
    assert trained == [more[0]] != [kept[0]]
    assert_same([outcome(t) for t in found.trials[:0:-1]], [outcome(t) for t in first.trials])


def test_another_build_is_refused_before_any_trial_trains(resume, tmp_path):
    resume(linear, jc.grid(lr=[0.1]))
    with pytest.raises(ValueError, match="another job: its optimizer"):
        resume(lambda lr: linear(2 * lr), jc.grid(lr=[0.3, 0.1]))
    with pytest.raises(FileExistsError):
        resume(linear, jc.grid(lr=[0.3]), resume=False)
    assert len(list(tmp_path.glob("run-*"))) == 1


def test_a_fit_and_a_sweep_share_no_folder(tmp_path):
    fit(checkpoint=tmp_path / "fit")
    sweep(linear, jc.grid(lr=[0.1]), checkpoint=tmp_path / "sweep")
    with pytest.raises(ValueError, match="holds a sweep"):
        fit(checkpoint=tmp_path / "sweep", resume=True)
    with pytest.raises(ValueError, match="holds a fit"):
        sweep(linear, jc.grid(lr=[0.1]), checkpoint=tmp_path / "fit", resume=True)
