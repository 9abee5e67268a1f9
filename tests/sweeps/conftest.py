from tests.training.conftest import _compile_quickly, _free_programs  # noqa: F401
