import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly(request):
    """Compiling is all that these tiny models cost. Kill tests must match other processes."""
    jax.config.update("jax_disable_most_optimizations", "test_kills" not in request.module.__name__)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
