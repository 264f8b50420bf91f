PYTHON ?= python3
OLDEST_PYTHON ?= python3.12
BIN := .venv/bin
# Files are taken in order, so that each worker starts the page and its browser only once.
PYTEST := -m pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all test-oldest lint recordings pictures gpu-check python-version

demo: .venv/.demo
	$(BIN)/dssd demo

test: .venv/.dev
	$(BIN)/python $(PYTEST) -m "not slow"

# Before a release, and after a change to the kernels, the packaging or the docs' examples.
test-all: .venv/.dev
	$(BIN)/python $(PYTEST)

# What GPU hosts have: Python 3.12 and torch 2.11, with the source run from this checkout.
test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/python $(PYTEST) tests/kernels/cuda tests/serving/test_zero_gpu.py

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

recordings: .venv/.demo
	$(BIN)/python -m benchmarks.record

pictures: .venv/.dev
	$(BIN)/python -m benchmarks.pictures

# With the packages that PYTHON already has, and no network.
gpu-check:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No CUDA GPU.')"
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -m cuda tests/kernels/cuda
	HF_HUB_OFFLINE=1 $(PYTHON) -m benchmarks.gpu

python-version:
	@$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -c 'import sys; \
	sys.version_info >= (3, 14) or sys.exit("DSSD needs Python 3.14 or newer, and %s is %s. Remove any .venv, then name a newer one, as in: make demo PYTHON=python3.14" % (sys.executable, sys.version.split()[0]))'

$(BIN)/python: | python-version
	$(PYTHON) -m venv .venv

.venv/.demo: requirements.txt constraints.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

.venv/.dev: requirements.txt constraints.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@ .venv/.demo

# Without PYENV_VERSION, pyenv would follow .python-version.
.venv-oldest/.installed: requirements.txt constraints.txt
	PYENV_VERSION=3.12 $(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install -r requirements.txt torch==2.11.0 \
		$$(grep -E '^(gradio|hypothesis|playwright|pytest|pytest-xdist|spaces)==' constraints.txt)
	touch $@
