"""Set-up for the tests, and for the examples in docstrings."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.training import compiled

# Four CPU devices for the tests that ask for them; the rest get one.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_device", jax.devices()[0])
# Accelerators round their products by default. On a CPU this would switch off Winograd's method.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _docstring_names(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        tmp_path = request.getfixturevalue("tmp_path")
        doctest_namespace.update(jax=jax, jnp=jnp, np=np, optax=optax, jc=jc, tmp_path=tmp_path)


@pytest.fixture(autouse=True, scope="module")
def _free_programs():
    """Each compiled program holds memory maps, and a process may have only so many."""
    yield
    jax.clear_caches()
    compiled.clear()
