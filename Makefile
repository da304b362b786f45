PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
MMLU ?= mmlu

.PHONY: install demo bench test test-remote lint

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/sbtrace extract --model smollm2-135m --layers spread --out out/demo.zarr --overwrite
	$(BIN)/sbtrace probe out/demo.zarr --report out/demo.html

# lmprobe is a rival in the benchmark, so it stays out of the environment itself.
bench: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/peers lmprobe==0.10.3
	PYTHONPATH=.venv/peers $(BIN)/python -m benchmarks.extraction "$(MMLU)" bfloat16
	PYTHONPATH=.venv/peers $(BIN)/python -m benchmarks.extraction "$(MMLU)" float32
	$(BIN)/python -m benchmarks.sweep
	$(BIN)/python -m benchmarks.analyses
	$(BIN)/python -m benchmarks.scaling "$(MMLU)"

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

test-remote: $(READY)
	tests/remote/run

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
