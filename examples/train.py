"""Train a small CNN on real images.

python examples/train.py           # Fashion-MNIST
python examples/train.py digits    # scikit-learn's digits, which need no download
"""

import argparse
import time

import jax
import optax

import jaxcnn as jc

# For each data set: its loader, the epochs, the batch size and the peak learning rate.
RECIPES = {
    "fashion": (jc.data.fashion_mnist, 3, 128, 5e-3),
    "digits": (jc.data.digits, 30, 32, 5e-3),
}

model = jc.serial(
    jc.rescale(1 / 255),
    *(jc.conv(32, 3, use_bias=False), jc.max_pool(2), jc.batch_norm(), jc.relu()),
    *(jc.conv(64, 3, use_bias=False), jc.max_pool(2), jc.batch_norm(), jc.relu()),
    jc.flatten(),
    *(jc.dense(128, use_bias=False), jc.batch_norm(), jc.relu()),
    jc.dropout(0.1),
    jc.dense(10),
)


def learn(data, epochs, batch_size, rate, seed=0):
    steps = epochs * (len(data.train[1]) // batch_size)
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(steps, rate), weight_decay=0.05)
    key = jax.random.key(seed)
    run = jc.fit(model, optimizer, data.train, key=key, epochs=epochs, batch_size=batch_size)
    return jc.evaluate(model, run.params, run.state, data.test)["accuracy"]


def main(name="fashion", seed=0):
    load, *recipe = RECIPES[name]
    data = load()
    print(jc.summary(model, data.train[0][:1]))
    began = time.perf_counter()
    accuracy = learn(data, *recipe, seed)
    print(f"test accuracy {accuracy:.2%}, in {time.perf_counter() - began:.1f} s")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small CNN on real images.")
    parser.add_argument("name", nargs="?", choices=RECIPES, default="fashion")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
