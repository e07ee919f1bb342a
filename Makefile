# Each target makes the environment it needs, in .venv. To choose a Python: make PYTHON=python3.13
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint dev

demo: .venv/installed
	$(BIN)/minidl demo

# The workers share the cores, so threads that wait must sleep and not spin.
test: dev
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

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
