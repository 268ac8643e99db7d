PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint

demo: $(VENV)/.has-demo
	$(BIN)/gatework train --config=vmoe/mnist5k --workdir=runs/demo
	$(BIN)/gatework eval --workdir=runs/demo

test: $(VENV)/.has-dev
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

test-slow: $(VENV)/.has-dev $(VENV)/.has-gpu-compile
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal -m slow

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package with one extra, once.
$(VENV)/.has-%: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
