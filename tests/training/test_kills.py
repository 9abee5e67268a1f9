import os
import random
import time

import numpy as np
import pytest

from tests.helpers import assert_same, python, start_python
from tests.training import job

#: Set it to 20 for the long form of this test.
KILLS = int(os.environ.get("JAXCNN_TEST_KILLS", "2"))


@pytest.mark.thorough
@pytest.mark.parametrize(("kind", "kills"), [("fit", KILLS), ("sweep", KILLS)])
def test_killed_and_resumed_equals_unbroken(kind, kills, tmp_path):
    epochs, rng = 60 * kills, random.Random(0)
    command = job.__file__, kind, tmp_path, "--epochs", epochs

    def written():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("checkpoint/run-*")}

    for _ in range(kills):
        before = written()
        with start_python(*command) as process:
            while written() == before and process.poll() is None:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.05))
            process.kill()
        assert process.returncode < 0
    python(*command)
    assert_same(dict(np.load(tmp_path / "0.npz")), job.train(kind, epochs=epochs))
