PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-slow lint conform sweep bench gpu-check

demo: $(READY)
	$(BIN)/reduce-runtime demo

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow'

test-slow: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conform: $(READY) sweep
	$(BIN)/reduce-runtime conform --large
	$(BIN)/reduce-runtime conform --timeout 900 --backend cuda-sim --backend musa-sim --backend ascend-sim

# For example: make sweep SWEEP='--part 1/4'
sweep: $(READY)
	$(BIN)/python tests/support/opinfo_sweep.py $(SWEEP)

gpu-check: $(READY)
	$(BIN)/reduce-runtime gpu-check

bench: $(READY)
	$(BIN)/reduce-runtime bench

$(READY): pyproject.toml requirements-dev.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	touch $@
