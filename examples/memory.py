"""Answer 9 to a 2, and then 20 to the next 2. That takes memory.

A dense network is a function of its input, so it must give both 2s one answer, and the best it can
do is their mean. A recurrent network also has its carry.
"""

import jax
import numpy as np
import optax

import jaxcnn as jc

INPUTS = np.array([2, 2], np.float32).reshape(1, 2, 1)
ANSWERS = np.array([9, 20], np.float32).reshape(1, 2, 1)


def answers(first_layer):
    model, optimizer = jc.serial(first_layer, jc.dense(1)), optax.adam(0.03)
    options = {"key": jax.random.key(0), "epochs": 600, "verbose": False}
    run = jc.fit(model, optimizer, (INPUTS, ANSWERS), loss=jc.losses.squared_error, **options)
    return jc.predict(model, run.params, run.state, INPUTS).ravel().tolist()


def main():
    found = {"dense": answers(jc.dense(32, jc.tanh())), "recurrent": answers(jc.gru(32))}
    for name, (first, second) in found.items():
        print(f"the {name} network answers {first:.2f}, then {second:.2f}")
    return found


if __name__ == "__main__":
    main()
