"""Hand-made features, an MLP, and one convolutional body under five heads, on Fashion-MNIST."""

import time

import jax
import numpy as np
import optax
from skimage.feature import hog
from sklearn.svm import LinearSVC

import jaxcnn as jc


def unit(features, size):
    return jc.serial(jc.conv(features, size, use_bias=False), jc.batch_norm(), jc.relu())


def head(first):
    return jc.serial(jc.flatten(), first, jc.relu(), jc.dense(10))


body = jc.serial(unit(16, 3), jc.max_pool(2), unit(64, 3), jc.max_pool(2))
NETWORKS = {
    "MLP": jc.models.mlp(),
    "CNN, dense head": jc.serial(body, head(jc.dense(256))),
    "CNN, no dense layer": jc.serial(body, unit(64, 3), jc.conv(10, 1), jc.global_avg_pool()),
    "CNN, low-rank head": jc.serial(body, head(jc.low_rank_dense(256, 16))),
    "CNN, Monarch head": jc.serial(body, head(jc.monarch_dense(256, 16))),
    "CNN, BTT head": jc.serial(body, head(jc.btt_dense(256))),
}


def hog_and_svm(data):
    def features(images):
        return np.stack([hog(image[..., 0], 9, (4, 4), (2, 2)) for image in images])

    svm = LinearSVC(C=0.1, dual=True, random_state=0).fit(features(data.train[0]), data.train[1])
    return svm.score(features(data.test[0]), data.test[1]), svm.coef_.size + svm.intercept_.size


def network(layers, data, epochs):
    model, steps = jc.serial(jc.rescale(1 / 255), layers), epochs * (len(data.train[1]) // 64)
    optimizer = optax.chain(
        optax.adam(optax.cosine_onecycle_schedule(steps, 3e-3)), jc.scale_by_structure()
    )
    run = jc.fit(
        model,
        optimizer,
        data.train,
        key=jax.random.key(0),
        epochs=epochs,
        batch_size=64,
        verbose=False,
    )
    accuracy = jc.evaluate(model, run.params, run.state, data.test)["accuracy"]
    return accuracy, jc.summary(model, data.train[0][:1]).total_params


def main(data=None, epochs=2):
    data, found = data or jc.data.fashion_mnist(), {}
    print(f"{'':20} accuracy  parameters  seconds")
    for name, layers in {"HOG and an SVM": None, **NETWORKS}.items():
        began = time.perf_counter()
        found[name] = accuracy, size = (
            network(layers, data, epochs) if layers else hog_and_svm(data)
        )
        print(
            f"{name:20} {accuracy:8.1%} {size:11,} {time.perf_counter() - began:8.0f}", flush=True
        )
    return found


if __name__ == "__main__":
    main()
