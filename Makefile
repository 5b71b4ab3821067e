PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python

.PHONY: demo test lint benchmark gpu

demo: .venv/installed
	$(BIN)/armillary demo

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed
	$(INSTALL) --group peers
	$(BIN)/python -m benchmarks

# CUDA=13 for a CUDA 13 driver.
CUDA ?= 12
gpu: .venv/installed
	$(INSTALL) --editable '.[cuda$(CUDA)]' --group peers xpysom
	$(BIN)/python -c 'from armillary.fitting.devices import require_gpu; require_gpu()'
	$(BIN)/pytest tests/fitting/test_devices.py
	$(BIN)/python -m benchmarks.gpu

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(INSTALL) --editable . --group dev
	touch $@
