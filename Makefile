# Each target creates .venv and installs into it when needed. PYTHON picks the interpreter.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tested versions for this Python, if there is such a file.
PYTHON_VERSION := $(shell $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -c 'import sys; print(*sys.version_info[:2], sep=".")')
CONSTRAINTS := $(wildcard constraints/python$(PYTHON_VERSION).txt) constraints/peers.txt
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: run test fuzz lint format notebooks docs peers bench constraints

run: $(VENV)/.base
	$(BIN)/pullback profile

# ARGS goes to pytest: make test ARGS="tests/ir -x", or ARGS="-m slow".
test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

# Random models against XLA: make fuzz COUNT=10000 FIRST=0. The same command continues a run.
fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.fuzz run $(COUNT:%=--count %) $(FIRST:%=--first %) $(LOG:%=--log %)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

notebooks: $(VENV)/.dev $(VENV)/.notebooks
	$(BIN)/pytest -m slow tests/test_notebooks.py

# The manual as a site, in site/. It executes nothing, and fails on a broken link or anchor.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

# PyTorch takes some gigabytes. The comparisons with R are skipped without Rscript.
peers: $(VENV)/.dev $(VENV)/.peers
	$(BIN)/pytest -m peer -rs $(ARGS)

# The comparisons with other libraries are in experiments/ and need the bench extra.
bench: $(VENV)/.base
	$(BIN)/pullback bench radon
	$(BIN)/pullback bench transformer
	$(BIN)/pullback bench lenet5

# Needs uv. Resolves the newest versions that fit pyproject.toml.
constraints:
	for version in 3.11 3.12; do \
		uv pip compile --quiet --no-header --no-annotate --python-version $$version \
			--extra dev --extra docs --extra notebooks pyproject.toml > constraints/python$$version.txt || exit; \
	done

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Pullback needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base $(VENV)/.dev $(VENV)/.docs $(VENV)/.notebooks $(VENV)/.peers: $(VENV)/.%: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	@echo "Installing into $(VENV); the first time takes a minute or two."
	$(INSTALL) $(addprefix --constraint ,$(CONSTRAINTS)) --editable '.$(if $(filter base,$*),,[$*])'
	@touch $@ $(VENV)/.base
