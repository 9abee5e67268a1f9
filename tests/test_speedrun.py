import numpy as np
import pytest

import jaxcnn as jc
from examples import speedrun

SMALL = {"widths": (8, 16, 16), "epochs": 4, "batch_size": 32}


@pytest.mark.thorough
def test_the_recipe_learns_from_cifars_files(tmp_path):
    """The digits stand in for CIFAR-10's pictures."""

    def write(name, images, labels):
        planes = np.tile(images.repeat(4, 1).repeat(4, 2).reshape(len(labels), -1), 3)
        np.hstack([labels[:, None].astype(np.uint8), planes]).tofile(tmp_path / name)

    digits = jc.data.digits()
    write("test_batch.bin", *digits.test)
    for number in range(5):
        write(f"data_batch_{number + 1}.bin", *(part[number::5] for part in digits.train))
    (tmp_path / "batches.meta.txt").write_text("\n".join(digits.classes))
    (accuracy,) = speedrun.main(tmp_path, seeds=1, **SMALL)
    assert accuracy > 0.9
