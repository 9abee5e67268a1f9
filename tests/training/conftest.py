import jax
import pytest

from jaxcnn.training import compiled


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly():
    """Compiling is all that these tiny models cost. `job.py` does the same."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True, scope="module")
def _free_programs():
    """Unlike the root's, it keeps JAX's programs for single operations, which these all share."""
    yield
    compiled.clear()
