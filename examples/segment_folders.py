"""From folders of images and palette masks: a U-Net, stopped early on mIoU, and each class's score.

Usage: python examples/segment_folders.py IMAGES MASKS CLASS...

The classes name the masks' values 0, 1, 2 and so on. Pixels of 255 are void.
"""

import functools
import sys

import jax
import optax

import jaxcnn as jc

VOID = 255


def main(images, masks, classes, size=128, width=16, depth=3, epochs=100, patience=8):
    data = jc.data.mask_folder(images, masks, size, classes=classes)
    rest, test = data.split(0.15)
    train, validation = rest.split(0.15)

    model = jc.serial(jc.rescale(1 / 255), jc.models.unet(len(classes), width=width, depth=depth))
    run = jc.fit(
        model,
        optax.adam(3e-3),
        train.stream(8),
        validation=validation.arrays(),
        key=jax.random.key(0),
        epochs=epochs,
        loss=functools.partial(jc.losses.cross_entropy, ignore=VOID),
        metrics=[jc.metrics.iou()],
        augment=jc.augment.together(jc.random_flip(), jc.random_resized_crop(size, scale=(0.6, 1))),
        patience=patience,
        monitor="val_iou",
    )
    print(f"Best validation mIoU: {max(run.history['val_iou']):.3f}, in {run.epochs} epochs")

    pictures, truth = test.arrays()
    logits = jc.predict(model, run.params, run.state, pictures, batch_size=8)
    report = jc.report(logits, truth, data.classes, ignore=VOID)
    print(report)
    return run, report


if __name__ == "__main__":
    main(*sys.argv[1:3], sys.argv[3:]) if len(sys.argv) > 4 else sys.exit(__doc__)
