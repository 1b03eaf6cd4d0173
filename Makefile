PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: run test test-slow test-aarch64 lint docs bench venv

run: $(VENV)/.installed
	$(BIN)/minitensor train FetchReach-v4

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m slow

test-aarch64:
	PYTHON=$(PYTHON) tests/aarch64.sh

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.installed-bench
	$(BIN)/python benchmarks/cpu.py
	$(BIN)/python benchmarks/large.py
	$(BIN)/python benchmarks/eager.py
	$(BIN)/python benchmarks/convolution.py
	$(BIN)/python benchmarks/recurrent.py
	$(BIN)/python benchmarks/nature_cnn.py
	$(BIN)/python benchmarks/contention.py
	$(BIN)/python benchmarks/algorithms.py
	$(BIN)/python benchmarks/scores.py
	$(BIN)/python benchmarks/defaults.py speed
	$(BIN)/python benchmarks/defaults.py scores
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/teams.py
	$(BIN)/python benchmarks/population.py
	$(BIN)/python benchmarks/parallel.py
	$(BIN)/python benchmarks/remote.py
	$(BIN)/python benchmarks/imitation.py
	$(BIN)/python benchmarks/fetch_reach.py
	$(BIN)/python benchmarks/fetch_steps.py
	$(BIN)/python benchmarks/fetch_tasks.py
	$(BIN)/python benchmarks/atari.py speed
	$(BIN)/python benchmarks/emulator.py speed
	$(BIN)/python benchmarks/frames.py
	$(BIN)/python benchmarks/camera.py speed
	$(BIN)/python benchmarks/long_run.py checkpoint
	$(BIN)/python benchmarks/long_run.py memory

venv: $(BIN)/pip

# The pip that comes with Python 3.10 backtracks without end over MuJoCo's dependencies.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*,viz,stats,onnx,mpi,demos,atari,games,tune,vision]"
	touch $@ $(VENV)/.installed
