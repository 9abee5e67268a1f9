PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs accelerator

demo: $(VENV)/.has-data
	$(BIN)/python examples/train.py digits

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(PYTEST_ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-docs
	$(BIN)/pdoc jaxcnn '!jaxcnn.models.' jaxcnn.core.ops jaxcnn.analysis.plot \
		jaxcnn.training.augment jaxcnn.training.losses jaxcnn.training.metrics \
		--docformat google --output-directory site

# Installs nothing: $(PYTHON) must have jaxcnn's dependencies, with JAX's build for the accelerator.
accelerator:
	$(PYTHON) -m benchmarks.accelerator $(ACCELERATOR_ARGS)

# Installs the package with one of its extras.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PIP_ARGS)
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
