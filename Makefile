PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
BENCHMARKS := $(basename $(notdir $(shell grep -l "^if __name__" benchmarks/*.py)))

.PHONY: demo test lint bench gpu

demo: .venv/installed
	$(BIN)/phsic demo

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not cuda"
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m cuda

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs and downloads nothing: without a .venv, it takes $(PYTHON) as it is.
gpu:
	HF_HUB_OFFLINE=1 PYTHONPATH=.:kernels:streaming \
		$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu --tests

bench: .venv/benchmarks-installed
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name --device $(DEVICE) || exit; done

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@

# phsic-cli has a `phsic` command of its own, so it is kept out of .venv.
.venv/benchmarks-installed: .venv/installed benchmarks/requirements.txt
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	$(BIN)/pip install --quiet --no-deps --upgrade --target .bench/peers phsic-cli==0.1.0
	touch $@
