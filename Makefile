PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/demo.stamp
	$(BIN)/elbowroom demo

test: .venv/dev.stamp
	$(BIN)/python -m pytest

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.stamp: requirements-%.txt requirements-demo.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $< -e .
	touch $@
