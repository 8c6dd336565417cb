# Each target but test-gpu makes .venv if it is missing.
PYTHON ?= python3
BIN := .venv/bin
OUT ?= runs/$(shell date +%Y%m%d-%H%M%S)
OUT := $(OUT)

.PHONY: run test test-quick test-gpu lint docs

run: .venv/core
	$(BIN)/python run.py --out $(OUT)
	$(BIN)/python -m feature_eval.linear --ckpt $(OUT)

test: .venv/dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-quick: .venv/dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev
	$(BIN)/python -m scripts.write_reference

# Installs nothing, so that it works offline, with .venv or else with the machine's own Python.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
test-gpu:
	$(GPU_PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'no CUDA here')"
	$(GPU_PYTHON) -m pytest -m gpu tests/engine
	$(GPU_PYTHON) -m benchmarks.engine --seconds 8 --rounds 1
	$(GPU_PYTHON) -m benchmarks.time_to_accuracy --minutes 0.25 --rows default fast

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ .venv/core
