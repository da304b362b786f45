PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: install demo test test-remote lint

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/sbtrace extract --model smollm2-135m --layers spread --out out/demo.zarr --overwrite
	$(BIN)/sbtrace probe out/demo.zarr --report out/demo.html

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

test-remote: $(READY)
	tests/remote/run

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
