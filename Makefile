PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXPERIMENTS := $(filter-out figures,$(basename $(notdir $(wildcard experiments/*.py))))
DEMO := store_planning store_evaluation store_learning robot

# `make gpu` installs nothing if PYTHON already has what it needs.
GPU_READY = $(shell $(PYTHON) -c 'import hypothesis, jax, psutil, pytest, scipy' 2>/dev/null && echo yes)
GPU_VENV ?= .venv-gpu
CUDA ?= cuda13

.PHONY: demo test soak lint bench gpu gpu-compile experiments docs

demo: $(VENV)/plot.installed
	@for name in $(DEMO); do echo; echo "== $$name"; $(BIN)/python experiments/$$name.py || exit 1; done

test: $(VENV)/test.installed
	$(BIN)/python -m pytest --numprocesses auto --dist worksteal $(ARGS)

soak: $(VENV)/test.installed
	$(BIN)/python -m tests.hard.soak $(ARGS)

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/bench.installed
	@# These two ask for CUDA wheels or another JAX, and run without them.
	$(BIN)/pip install --quiet --no-deps mdpax==0.2.2 jaxdp==0.4.0
	$(BIN)/python -m experiments.benchmarks $(SUITES)

gpu:
	@$(if $(GPU_READY),,$(MAKE) --silent VENV=$(GPU_VENV) $(GPU_VENV)/test.installed $(GPU_VENV)/$(CUDA).installed)
	@$(if $(GPU_READY),$(PYTHON),$(GPU_VENV)/bin/python) -m experiments.gpu $(ARGS)

gpu-compile:
	@$(MAKE) --silent VENV=$(GPU_VENV) $(GPU_VENV)/$(CUDA).installed
	@$(GPU_VENV)/bin/python -m experiments.gpu.compile $(ARGS)

experiments: $(VENV)/plot.installed
	@for name in $(EXPERIMENTS); do echo; echo "== $$name"; $(BIN)/python experiments/$$name.py || exit 1; done

docs: $(VENV)/docs.installed
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]' $(PINS)
	touch $@
