# Each target installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
# More requirements for the test environment, such as a JAX version.
WITH ?=

BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-gpu test-docs lint bench

demo: $(VENV)/.base
	$(BIN)/python -m nnlib.demo $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

test-gpu: $(VENV)/.dev
	JAX_DISABLE_MOST_OPTIMIZATIONS=0 timeout 3000 $(BIN)/python -m pytest -q -m gpu $(ARGS)

# Runs the notebooks, and every Python block of the README and docs/.
test-docs: $(VENV)/.dev $(VENV)/.notebooks $(VENV)/.bench
	$(BIN)/python -m pytest -q -n 2 tests/docs -m docs $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/layers.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

$(VENV)/.dev $(VENV)/.notebooks $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[$*]" $(WITH)
	@touch $@
