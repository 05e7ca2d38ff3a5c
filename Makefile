PYTHON ?= python3
BIN := .venv/bin
# Test workers that spin on each other's cores run many times slower.
ONE_THREAD := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive
PYTEST := pytest -q -n 2 --dist worksteal
ON_GPU := PYTHONPATH=.:algorithms:$$PYTHONPATH $(or $(GPU_PYTHON),$(BIN)/python) -m
GPU_WORKERS ?= 8
GPU_TESTS := tests/test_gpu.py tests/test_cuda.py tests/newton_losses/test_guard_kernel.py tests/newton_algorithms/sorting

# The oldest that we allow. .venv has the newest.
OLDEST_PYTHON ?= python3.12
OLDEST_TORCH := 2.11

.PHONY: demo test test-versions gpu docs

demo: .venv/plot.installed
	$(BIN)/newton-losses demo

test: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mkdocs build --strict
	$(ONE_THREAD) $(BIN)/$(PYTEST)

test-versions: .venv/oldest/installed .venv/dev.installed
	$(ONE_THREAD) .venv/oldest/bin/$(PYTEST)
	$(ONE_THREAD) $(BIN)/$(PYTEST)

# GPU_PYTHON names an interpreter to use in place of .venv, for a machine that has its own torch.
gpu: $(if $(GPU_PYTHON),,.venv/dev.installed)
	$(ONE_THREAD) $(ON_GPU) pytest -q --disable-plugin-autoload -p xdist.plugin -n $(GPU_WORKERS) --dist worksteal --cuda -m gpu $(GPU_TESTS)
	$(ON_GPU) newton_losses speed --device cuda

docs: .venv/dev.installed
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

.venv/oldest/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(OLDEST_PYTHON) -m venv $(@D)
	grep -Ev '^(torch|triton)==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint $(@D)/constraints.txt "torch==$(OLDEST_TORCH).*" --editable ".[dev]"
	touch $@
