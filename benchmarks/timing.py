"""Timing within one process."""

import time
from collections.abc import Callable

import jax


def alternate(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each call's best time in seconds. Calls take turns, so a noisy spell hits them all."""
    best = dict.fromkeys(calls, float("inf"))
    for call in calls.values():
        jax.block_until_ready(call())
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            jax.block_until_ready(call())
            best[name] = min(best[name], time.perf_counter() - start)
    return best
