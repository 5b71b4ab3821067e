PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv --quiet
INSTALL := $(UV) pip install --compile-bytecode --python $(BIN)/python
# What runs on other versions too: the main job, the explorer's page, workers and the readers.
CORE_TESTS := \
	tests/commands/test_commands.py::test_the_main_job_separates_stars_galaxies_and_quasars \
	tests/views/test_explorer.py::test_nothing_is_served_without_the_secret \
	tests/parallel/test_clusters.py::test_local_workers_are_private_each_see_one_gpu_and_end \
	tests/io/readers

.PHONY: demo test test-lowest test-newest constraints stress lint docs benchmark gpu

demo: .venv/installed
	$(BIN)/armillary demo

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile

# The lowest versions that pyproject.toml allows.
test-lowest: .venv/installed
	$(UV) venv --clear --python $(BIN)/python build/lowest
	$(UV) pip install --python build/lowest --resolution lowest-direct --editable .
	$(UV) pip install --python build/lowest --group test
	build/lowest/bin/pytest -n 2 --dist loadfile $(CORE_TESTS)

# The newest versions, on a newer Python.
NEWEST_PYTHON ?= python3.13
test-newest: .venv/installed
	$(UV) venv --clear --python $(NEWEST_PYTHON) build/newest
	$(UV) pip install --python build/newest --editable . --group test
	build/newest/bin/pytest -n 2 --dist loadfile $(CORE_TESTS)

# Pin the newest versions for Python 3.11. Run the tests before you commit them.
# One package of the site stays free, since its newest versions refuse early releases of 3.11.
constraints: .venv/installed
	$(UV) pip compile pyproject.toml --group dev --python-version 3.11 --upgrade \
		--no-header --no-annotate --output-file constraints.txt \
		--no-emit-package pymdown-extensions

# Many examples for each property, damaged files, and commands and workers killed at random moments.
stress: export HYPOTHESIS_PROFILE = long
stress: export PYTEST_TIMEOUT = 7200
stress: .venv/installed
	$(BIN)/pytest -n 2 -m hypothesis
	$(BIN)/pytest tests/commands/test_kills.py tests/parallel/test_lost_workers.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/site/stage.py
	$(BIN)/zensical build --clean --strict

benchmark: .venv/installed
	$(INSTALL) --group peers
	$(BIN)/python -m benchmarks

# CUDA=13 for a CUDA 13 driver.
CUDA ?= 12
gpu: .venv/installed
	$(INSTALL) --editable '.[cuda$(CUDA)]' --group peers xpysom
	$(BIN)/python -c 'from armillary.parallel.gpu import require_gpu; require_gpu()'
	$(BIN)/pytest -x -s tests/parallel/test_devices.py -k the_commands
	$(BIN)/pytest tests/kernels/test_cuda.py tests/parallel/test_devices.py -k 'not the_commands'
	$(BIN)/python -m benchmarks.gpu

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(INSTALL) --constraint constraints.txt --editable . --group dev
	touch $@
