"""Kernels stay inside their memory, and need nothing of the thread pool."""

import pytest

from tests.helpers import assert_same, python
from tests.kernels import frames, launches
from tests.kernels.cases import needs_kernels

pytestmark = needs_kernels


@pytest.mark.parametrize("count", [1, pytest.param(25, marks=pytest.mark.thorough)])
def test_no_kernel_strays_or_reads_stale_memory(count):
    printed = python("-W", "ignore", "-m", "tests.kernels.guarded", count)
    assert printed.count("lanes:") == 3 * (len(launches.EACH_KIND) + 6 * count)
    assert printed.endswith("No faults.\n")


@pytest.mark.parametrize("behaviour", [{}, {"eager": True}, {"full": True}])
def test_helpers_may_start_late_or_at_once_or_never(behaviour):
    pool = frames.ThreadPool(3, **behaviour)
    for caught in launches.EACH_KIND[0].launches():
        assert_same(frames.run(caught, pool), frames.run(caught))
    assert pool.scheduled > 0
    assert bool(pool.waiting) == (not behaviour)
    pool.drain()
    assert pool.live_errors == 0
