# Each target makes the environment it needs, in .venv. To choose a Python: make PYTHON=python3.13
PYTHON ?= python3
BIN := .venv/bin

# The workers share the cores, so threads that wait must sleep and not spin.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-rest test-plain lint dev

demo: .venv/installed
	$(BIN)/minidl demo

test: dev
	$(PYTEST) --skip-slow $(ARGS)

test-rest: dev
	$(PYTEST) --rest $(ARGS)

# The tests left out call kernels directly or only read data, so the switch changes nothing there.
test-plain: dev
	MINIDL_ACCEL=0 $(PYTEST) --ignore tests/data --ignore tests/kernels/cpu --ignore tests/kernels/lab \
		--ignore tests/kernels/cuda/test_compiles.py $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

dev: .venv/installed-dev

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ .venv/installed

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("minidl needs Python 3.11 or newer: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
