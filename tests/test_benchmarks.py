import os
import sys

import pytest

from benchmarks import harness, report
from benchmarks.workloads import FASHION

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Workers are suspended by signals.")


class ScriptedWorker:
    def __init__(self, *seconds):
        self.seconds = iter(seconds)

    def call(self, *_):
        return {"seconds": next(self.seconds)}


def test_a_race_takes_medians_and_drops_only_hopeless_peers():
    rounds = {"ours": (9, 1, 2), "fast": (4, 4, 4), "close": (5, 5, 1), "slow": (8, 8, 8)}
    contestants = {n: harness.Contestant(ScriptedWorker(*s), n, {}) for n, s in rounds.items()}
    case = harness.race(contestants, 3, [("fast", "close", "slow")])
    assert [len(result["rounds"]) for result in case.values()] == [3, 3, 3, 2]
    assert report.ratio(case, ["fast", "close", "slow"]) == 2
    case["fast"]["skipped"] = "failed"
    assert report.ratio(case, ["fast", "close", "slow"]) == 2.5


def test_a_worker_outlives_a_failure_and_starts_again_after_a_crash():
    with harness.Worker(sys.executable, patience=600) as worker:
        first = worker.call("os:getpid")
        assert worker.call("math:sqrt", -1) == {"skipped": "failed"}
        assert worker.call("builtins:print", "no answer") is None
        assert worker.call("os:getpid") == first
        assert worker.call("os:_exit", 1) == {"skipped": "failed"}
        assert worker.call("os:getpid") != first


def test_a_run_that_misses_its_goal_has_no_time():
    assert FASHION.outcome([0.9, 0.919]) == {"skipped": "reached only 91.9%"}
    assert FASHION.outcome([0.9, 0.921])["steps"] == 2 * FASHION.steps_between_tests
