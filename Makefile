PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python

.PHONY: demo test stress lint docs benchmark gpu

demo: .venv/installed
	$(BIN)/armillary demo

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile

# Many examples for each property, damaged files, and commands and workers killed at random moments.
stress: export HYPOTHESIS_PROFILE = long
stress: .venv/installed
	$(BIN)/pytest -n 2 -m hypothesis
	$(BIN)/pytest tests/cli/test_kills.py tests/fitting/test_lost_workers.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/mkdocs build

benchmark: .venv/installed
	$(INSTALL) --group peers
	$(BIN)/python -m benchmarks

# CUDA=13 for a CUDA 13 driver.
CUDA ?= 12
gpu: .venv/installed
	$(INSTALL) --editable '.[cuda$(CUDA)]' --group peers xpysom
	$(BIN)/python -c 'from armillary.fitting.devices import require_gpu; require_gpu()'
	$(BIN)/pytest tests/kernels/test_cuda.py tests/fitting/test_devices.py
	$(BIN)/python -m benchmarks.gpu

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(INSTALL) --editable . --group dev
	touch $@
