# Every target sets up what it needs in .venv.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint api docs benchmark

demo: .venv/core-installed
	$(BIN)/mate-plugin demo

test: .venv/dev-installed
	$(BIN)/pytest -q -n 2

lint: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

api: .venv/dev-installed
	$(BIN)/python docs/api_page.py

docs: .venv/dev-installed
	$(BIN)/mkdocs build --strict

benchmark: .venv/dev-installed
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

# qpth is only a yardstick. It asks for numpy 1, and runs on numpy 2.
.venv/dev-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[dev]"
	$(BIN)/pip install --no-deps qpth==0.0.18
	touch $@
