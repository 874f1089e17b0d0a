PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXPERIMENTS := $(filter-out figures,$(basename $(notdir $(wildcard experiments/*.py))))
DEMO := store_planning store_evaluation store_learning robot

.PHONY: demo test lint bench experiments docs

demo: $(VENV)/plot.installed
	@for name in $(DEMO); do echo; echo "== $$name"; $(BIN)/python experiments/$$name.py || exit 1; done

test: $(VENV)/test.installed
	$(BIN)/python -m pytest --numprocesses auto --dist worksteal $(ARGS)

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/bench.installed
	@# These two ask for CUDA wheels or another JAX, and run without them.
	$(BIN)/pip install --quiet --no-deps mdpax==0.2.2 jaxdp==0.4.0
	$(BIN)/python -m experiments.benchmarks $(SUITES)

experiments: $(VENV)/plot.installed
	@for name in $(EXPERIMENTS); do echo; echo "== $$name"; $(BIN)/python experiments/$$name.py || exit 1; done

docs: $(VENV)/docs.installed
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]' $(PINS)
	touch $@
