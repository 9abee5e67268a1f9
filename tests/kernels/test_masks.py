import jax
import numpy as np
import pytest

from jaxcnn.kernels.masks import keep_mask
from tests.helpers import KEY

COUNT = 2**18


@pytest.mark.parametrize("rate", [0.0, 0.001, 0.2, 0.5, 0.999, 1.0])
def test_the_share_dropped_is_the_rate_traced_or_not(rate):
    mask = np.asarray(keep_mask(KEY, rate, (COUNT,)))
    assert abs(1 - mask.mean() - rate) <= 4 * np.sqrt(rate * (1 - rate) / COUNT)
    np.testing.assert_array_equal(jax.jit(lambda r: keep_mask(KEY, r, (COUNT,)))(rate), mask)


def test_no_lag_correlates_within_a_mask_or_between_two():
    first, second = (
        np.fft.rfft(2.0 * np.asarray(keep_mask(k, 0.5, (COUNT,))) - 1)
        for k in (KEY, jax.random.key(1))
    )
    within, between = (np.fft.irfft(first * other.conj()) for other in (first, second))
    # The largest of this many normal values is about 4.7 standard deviations.
    assert max(abs(within[1:]).max(), abs(between).max()) < 6.5 * np.sqrt(COUNT)
