# Each target installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
# More requirements for the test environment, such as a JAX version.
WITH ?=

BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check
GPU_TESTS = env JAX_DISABLE_MOST_OPTIMIZATIONS=0 $(BIN)/python -m pytest -q tests/cells -m gpu

.PHONY: demo docs test test-slow test-modes test-gpu test-gpu-compile test-docs lint bench

demo: $(VENV)/.base
	$(BIN)/python -m nnlib.demo $(ARGS)

# The manual as a site, in site/. A broken link is an error.
docs: $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . site
	cp site/README.html site/index.html

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

# Tests that start several processes, or draw a wide sample.
test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 tests -m slow $(ARGS)

# Every public function without `jit`, under JAX's strict settings, and on symbolic shapes.
test-modes: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 tests/nnlib/test_modes.py -m modes $(ARGS)

test-gpu: $(VENV)/.dev
	timeout 3000 $(GPU_TESTS) $(ARGS)
	timeout 600 compute-sanitizer --error-exitcode 1 $(GPU_TESTS) -k "33 and lstm"

# Needs Python 3.12, and no GPU.
test-gpu-compile: $(VENV)/.dev $(VENV)/.gpu-compile
	JAX_PLATFORMS=cpu $(BIN)/python -m pytest -q -n 2 tests -m gpu_compile $(ARGS)

# Builds the site, and runs the notebooks and every Python block of the README and docs/.
test-docs: docs $(VENV)/.dev $(VENV)/.notebooks $(VENV)/.bench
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

$(addprefix $(VENV)/.,dev docs notebooks bench gpu-compile): $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[$*]" $(WITH)
	@touch $@
