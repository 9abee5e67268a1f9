from tests.training.conftest import _compile_quickly  # noqa: F401
