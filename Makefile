PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# With TESTS=test, PyTorch is not installed, and its tests are left out.
TESTS ?= torch-test
INSTALLED_FROM = pyproject.toml $(wildcard npu_emu/core/native/*.cc npu_emu/core/native/*.h)

.PHONY: demo test test-slow lint notebooks msprobe opinfo overflows executors docs benchmarks

demo: $(VENV)/.has-core
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-$(TESTS)
	$(BIN)/python -m pytest -q -n auto -m "not slow" $(ARGS)

test-slow: $(VENV)/.has-$(TESTS)
	$(BIN)/python -m pytest -q -n auto -m slow $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: $(VENV)/.has-dev
	$(BIN)/python notebooks/execute.py $(ARGS)

msprobe: $(VENV)/.has-msprobe
	test -x $(BIN)/msprobe
	$(BIN)/python -m pytest -q tests/accuracy/test_diff.py -k msprobe_reads

opinfo: $(VENV)/.has-torch-test
	$(BIN)/python -m tests.torch.kernels.opinfo $(ARGS)

overflows: $(VENV)/.has-torch-test
	$(BIN)/python -m tests.torch.kernels.overflows $(ARGS)

executors: $(VENV)/.has-test
	$(BIN)/python -m tests.dispatch.executors $(ARGS)

docs: $(VENV)/.has-docs
	$(BIN)/python docs/generate.py
	$(BIN)/python -m mkdocs build

benchmarks: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.model
	$(BIN)/python -m benchmarks.pytorch
	$(BIN)/python -m benchmarks.collectives
	$(BIN)/python -m benchmarks.answers

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-core: $(INSTALLED_FROM) | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.has-%: $(INSTALLED_FROM) | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
