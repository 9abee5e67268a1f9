"""From a folder of pictures to a confusion matrix, Grad-CAM pictures, a model file and ONNX.

python examples/finetune.py TRAIN_FOLDER TEST_FOLDER    # a subfolder for each class
python examples/finetune.py                             # 200 Fashion-MNIST images, as files
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from PIL import Image

import jaxcnn as jc

KEY = jax.random.key(0)


def main(
    train_folder, test_folder, name="timm/resnet18.a1_in1k", size=96, epochs=8, out=Path("out")
):
    folder = jc.data.image_folder(train_folder, size)
    train, classes = folder.arrays(), folder.classes
    images, labels = test = jc.data.image_folder(test_folder, size, classes=classes).arrays()
    options = {
        "key": KEY,
        "epochs": epochs,
        "batch_size": 20,
        "augment": jc.augment.together(jc.random_flip()),
    }

    # First train a new head on the frozen body.
    model = jc.models.pretrained(name, classes=len(classes)).model
    probe = jc.replace(model, "body", jc.frozen)
    head_only = jc.fit(probe, optax.adam(1e-2), train, **options)

    # Then train it all, the body more gently than the head.
    def adam(peak):
        return optax.adam(optax.cosine_decay_schedule(peak, epochs * max(1, len(folder) // 20)))

    gently = optax.partition(
        {"body": adam(1e-3), "head": adam(3e-3)}, {"body": "body", "head": "head"}
    )
    params, state = jc.transfer(model, KEY, images, head_only.params, head_only.state)
    run = jc.fit(model, gently, train, params=params, state=state, **options)

    out.mkdir(parents=True, exist_ok=True)
    outputs = jc.predict(model, run.params, run.state, images)
    jc.plot.confusion_matrix(outputs, labels, classes).savefig(out / "confusion.png")
    jc.plot.mistakes(images, outputs, labels, classes, most=8).savefig(out / "mistakes.png")
    shown = np.linspace(0, len(images) - 1, 8).astype(int)
    heat = jax.jit(jc.grad_cam, static_argnums=0)(model, run.params, run.state, images[shown])
    jc.plot.overlay(images[shown], heat, [classes[n] for n in outputs[shown].argmax(-1)]).savefig(
        out / "grad_cam.png"
    )

    params, state = jc.transfer(model, KEY, images, {}, {}, fresh=["body", "head"])
    scratch = jc.fit(model, adam(1e-3), train, params=params, state=state, **options)
    runs = {
        "head only": (probe, head_only),
        "fine-tuned": (model, run),
        "from scratch": (model, scratch),
    }
    found = {
        label: jc.evaluate(m, r.params, r.state, test)["accuracy"] for label, (m, r) in runs.items()
    }
    print("test accuracy:", ", ".join(f"{label} {value:.1%}" for label, value in found.items()))

    # The first file is for jc.load_model, and the second for programs that have no JAX.
    weights, path = (run.params, run.state), out / "finetuned.safetensors"
    jc.save(path, *weights, model=model, classes=classes, preprocess=folder.read)
    jc.export(out / "finetuned.onnx", model, *weights, images, classes=classes)
    return found


def write_pictures(folder, data, classes, each):
    for label, name in enumerate(classes):
        subfolder = folder / name.replace("/", " or ")
        subfolder.mkdir(parents=True, exist_ok=True)
        for index in np.flatnonzero(data[1] == label)[:each]:
            Image.fromarray(data[0][index, ..., 0]).save(subfolder / f"{index}.png")
    return folder


if __name__ == "__main__":
    if sys.argv[1:]:
        main(*sys.argv[1:3])
    else:
        fashion = jc.data.fashion_mnist()
        main(
            write_pictures(Path("out/fashion/train"), fashion.train, fashion.classes, 20),
            write_pictures(Path("out/fashion/test"), fashion.test, fashion.classes, 100),
        )
