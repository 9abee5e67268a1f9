import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly(request):
    """These models are tiny, so compiling is all their cost. Kill tests compare across processes."""
    jax.config.update("jax_disable_most_optimizations", "checkpoint" not in request.module.__name__)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
