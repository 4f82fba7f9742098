PYTHON ?= python3
BIN := .venv/bin
FRAMEWORKS := .venv-frameworks
SGLANG := .venv-sglang
TORCH := torch==2.13.0

.PHONY: demo demo-vllm demo-trl test test-sglang test-frameworks test-vllm-releases trainer-fixtures lint

demo: .venv/.demo
	$(BIN)/affinec inspect examples/mlp.shard
	$(BIN)/python examples/train_and_sync.py

demo-vllm: $(FRAMEWORKS)/.installed
	$(FRAMEWORKS)/bin/python examples/train_with_vllm.py

demo-trl: $(FRAMEWORKS)/.installed
	$(FRAMEWORKS)/bin/python examples/grpo_with_trl.py

test: .venv/.test
	$(BIN)/pytest -n 2 --dist loadfile

test-sglang: $(SGLANG)/.installed
	$(SGLANG)/bin/pytest tests/sglang

test-frameworks: $(FRAMEWORKS)/.installed
	$(FRAMEWORKS)/bin/pytest tests/frameworks --ignore tests/frameworks/releases --ignore tests/frameworks/quantizers
	PYTHONPATH=$(FRAMEWORKS)/quantizers $(FRAMEWORKS)/bin/pytest tests/frameworks/quantizers

test-vllm-releases: $(FRAMEWORKS)/.installed
	tests/frameworks/releases/run $(FRAMEWORKS)

trainer-fixtures: $(FRAMEWORKS)/.installed
	tests/trainers/write $(FRAMEWORKS)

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

# vLLM pins transformers and lark, so the real frameworks have an environment of their own.
$(FRAMEWORKS)/.installed: pyproject.toml tests/frameworks/install
	test -x $(FRAMEWORKS)/bin/pip || $(PYTHON) -m venv $(FRAMEWORKS)
	$(FRAMEWORKS)/bin/pip install --quiet $(TORCH) -e .
	tests/frameworks/install $(FRAMEWORKS) $(TORCH)
	touch $@

# SGLang pins another transformers than vLLM.
$(SGLANG)/.installed: pyproject.toml tests/sglang/install
	test -x $(SGLANG)/bin/pip || $(PYTHON) -m venv $(SGLANG)
	$(SGLANG)/bin/pip install --quiet $(TORCH) -e .
	tests/sglang/install $(SGLANG) $(TORCH)
	touch $@
