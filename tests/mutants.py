"""Plant plausible bugs one at a time, and check that a test fails for each.

Run `python -m tests.mutants` from the repository's root. It works on a copy.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CONV, POOL, NORM = (f"kernels/test_{name}.py" for name in ("conv", "pool", "norm"))
CASES, FIT, FEEDS = "layers/test_cases.py", "training/test_fit.py", "training/test_batches.py"

#: The file, the right code, the wrong code, and the tests that should notice.
MUTANTS = [
    ("kernels/conv/cpu.py", "jnp.flip(b, axes)", "b", f"{CONV} -k do_not_divide"),
    ("kernels/conv/cpu.py", "-1).sum(-1)", "-1).mean(-1)", f"{CONV} -k groups or do_not_divide"),
    ("kernels/conv/chunks.py", "if batch % size:", "if False:", f"{CONV} -k chunked"),
    ("kernels/conv/rule.py", "sorted(pair) == [0, k - 1]", "False", f"{CONV} -k future"),
    ("kernels/conv/folding.py", "window.dilation[-1] - 1)", "0)", f"{CONV} -k folding"),
    (
        "kernels/conv/winograd.py",
        "np.eye(coefficients)[-1]",
        "np.eye(coefficients)[0]",
        f"{CONV} -k winograd",
    ),
    ("kernels/pool.py", "view > best", "view >= best", POOL),
    ("kernels/pool.py", "reversed(range(window.rank))", "range(window.rank)", POOL),
    (
        "kernels/masks.py",
        "_avalanche(_avalanche(position + first) ^ second)",
        "_avalanche(position)",
        "kernels/test_masks.py",
    ),
    ("kernels/norm.py", " - drift * drift", "", f"{NORM} -k second"),
    ("kernels/norm.py", "bias - drift * gain", "bias", NORM),
    ("kernels/gelu.py", "0.5 - 0.5 *", "0.5 + 0.5 *", f"{CASES} -k gelu"),
    (
        "layers/norm.py",
        "var + var / (jnp.asarray(count, var.dtype) - 1)",
        "var",
        f"{CASES} -k batch_norm",
    ),
    (
        "layers/norm.py",
        "decay * old + (1 - decay) *",
        "(1 - decay) * old + decay *",
        f"{CASES} -k batch_norm",
    ),
    ("layers/dropout.py", "widen(x) * gain", "widen(x)", f"{CASES} -k dropout"),
    ("training/step.py", "fold(as_key(key), carry.step)", "as_key(key)", f"{FIT} -k shuffle"),
    ("training/step.py", "(carry.step + 1).astype", "(carry.step + 9).astype", f"{FIT} -k ema"),
    ("training/batches.py", "[*seed, epoch]", "seed", f"{FIT} -k shuffle"),
    ("training/loop.py", "1, self.sizes)", "1)", f"{FEEDS} -k short"),
    ("inference.py", "(slice(real),)", "(slice(None),)", f"{FIT} -k every_sample"),
]


def main():
    survivors = []
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(
            ".", Path(folder, "copy"), ignore=shutil.ignore_patterns(".*", "out")
        )
        for file, right, wrong, selection in MUTANTS:
            path = copy / "jaxcnn" / file
            source = path.read_text("utf-8")
            assert right in source, f"{file} no longer has {right!r}"
            path.write_text(source.replace(right, wrong), "utf-8")
            command = [
                sys.executable,
                "-B",
                "-m",
                "pytest",
                "-x",
                *f"tests/{selection}".split(" ", 2),
            ]
            caught = subprocess.run(command, cwd=copy, capture_output=True).returncode == 1
            path.write_text(source, "utf-8")
            print("caught  " if caught else "SURVIVED", file, right, flush=True)
            survivors += [] if caught else [file]
    sys.exit(bool(survivors))


if __name__ == "__main__":
    main()
