PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint recordings pictures gpu-check

demo: .venv/.demo
	$(BIN)/dssd demo

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

recordings: .venv/.demo
	$(BIN)/python -m benchmarks.record

pictures: .venv/.dev
	$(BIN)/python -m benchmarks.pictures

# With the packages that PYTHON already has, and no network.
gpu-check:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No CUDA GPU.')"
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -m cuda tests/cuda
	HF_HUB_OFFLINE=1 $(PYTHON) -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: requirements.txt constraints.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.demo
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@
