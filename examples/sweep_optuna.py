"""Optuna chooses the settings, and `jc.sweep` trains each batch of its trials."""

import jax
import optax
import optuna

import jaxcnn as jc


def build(lr, rate):
    network = jc.models.convnet(widths=[8], hidden=64, rate=rate)
    return jc.serial(jc.rescale(1 / 255), network), optax.adamw(lr)


def main(batches=4, batch=8):
    train, validation = jc.data.split(jc.data.digits().train, 0.2)
    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=batch, constant_liar=True)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for _ in range(batches):
        asked = [study.ask() for _ in range(batch)]
        space = [
            {
                "lr": one.suggest_float("lr", 1e-5, 1, log=True),
                "rate": one.suggest_float("rate", 0, 0.8),
            }
            for one in asked
        ]
        found = jc.sweep(
            build,
            space,
            train,
            validation=validation,
            key=jax.random.key(0),
            epochs=5,
            batch_size=32,
        )
        for one, trial in zip(asked, found.trials, strict=True):
            if trial.status == "diverged":
                study.tell(one, state=optuna.trial.TrialState.FAIL)
            else:
                study.tell(one, trial.scores["val_accuracy"])
        print(f"best so far: {study.best_value:.1%} with {study.best_params}")
    return study.best_value


if __name__ == "__main__":
    main()
