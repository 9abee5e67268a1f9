"""The two examples that draw, on the 8×8 digits."""

import numpy as np
import pytest

import jaxcnn as jc
from examples import dcgan, diffusion

DIGITS = jc.data.digits()


def nearest_digits(pictures):
    """For each picture, the label of the closest real digit, and the root mean square gap to it."""
    images, labels = DIGITS.train
    gaps = np.sqrt(((pictures[:, None] - images / 255) ** 2).mean((2, 3, 4)))
    return labels[gaps.argmin(1)], gaps.min(1)


@pytest.mark.thorough
def test_diffusion_draws_the_digits_that_it_is_asked_for(tmp_path):
    pictures, asked = diffusion.main(DIGITS, width=8, epochs=10, rows=2, out=tmp_path)
    drawn, gaps = nearest_digits(pictures)
    assert (drawn == asked).mean() >= 0.4
    assert gaps.mean() < 0.3
    assert (tmp_path / "diffusion.png").exists()


@pytest.mark.thorough
def test_the_gan_draws_many_kinds_of_digit(tmp_path):
    drawn, gaps = nearest_digits(dcgan.main(DIGITS, width=8, steps=600, out=tmp_path))
    assert len(set(drawn)) >= 7
    assert gaps.mean() < 0.26
    assert (tmp_path / "dcgan.png").exists()
