PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0

.PHONY: demo test lint

demo: .venv/.base
	$(BIN)/affinec inspect examples/mlp.shard
	$(BIN)/affinec run examples/mlp.shard --verify

test: .venv/.test
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.base: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) -e .
	touch $@

.venv/.%: .venv/.base
	$(BIN)/pip install --quiet $(TORCH) -e ".[$*]"
	touch $@
