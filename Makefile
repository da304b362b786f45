PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
UV := .venvs/uv/bin/uv
FLOORS := .venvs/floors
MMLU ?= mmlu
SCRATCH ?= out/shapes
PYTEST_FLAGS ?= --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: install demo bench bench-gpu check-gpu test test-all test-remote test-floors check-resolve check-install lint

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/sbtrace check tests/harness/samples_strict_*.jsonl --report out/check.html
	$(BIN)/sbtrace extract --model smollm2-135m --layers spread --out out/demo.zarr --overwrite
	$(BIN)/sbtrace probe out/demo.zarr --report out/demo.html

# lmprobe and probelab are rivals in the benchmark, so they stay out of the environment itself.
bench: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/peers lmprobe==0.10.3 probelab==0.1.0
	PYTHONPATH=.venv/peers $(BIN)/python -m benchmarks.extraction "$(MMLU)" bfloat16
	PYTHONPATH=.venv/peers $(BIN)/python -m benchmarks.extraction "$(MMLU)" float32
	$(BIN)/python -m benchmarks.extraction "$(MMLU)" bfloat16 200
	$(BIN)/python -m benchmarks.checking
	$(BIN)/python -m benchmarks.lengths
	$(BIN)/python -m benchmarks.tokens
	$(BIN)/python -m benchmarks.storing
	$(BIN)/python -m benchmarks.generation
	PYTHONPATH=.venv/peers $(BIN)/python -m benchmarks.detectors
	$(BIN)/python -m benchmarks.sweep
	$(BIN)/python -m benchmarks.patching
	$(BIN)/python -m benchmarks.analyses
	$(BIN)/python -m benchmarks.locking 16
	$(BIN)/python -m benchmarks.planning "$(MMLU)"
	$(BIN)/python -m benchmarks.scaling "$(MMLU)"

bench-gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu "$(MMLU)" "$(SCRATCH)" $(GPU_FLAGS)

# This needs no network once sbtrace is installed. The tests come last, so that one that fails does
# not cost the table.
check-gpu: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.gpu questions "$(SCRATCH)" --quick $(GPU_FLAGS)
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q tests/sbtrace/engine/test_cuda.py

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -m "not slow" $(PYTEST_FLAGS)

test-all: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q $(PYTEST_FLAGS)

test-remote: $(READY)
	tests/remote/run

# uv has an environment of its own, so that the next two targets do not need `make install`.
$(UV):
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet "uv>=0.13,<0.14"

# The pins are exact, so a floor that another package rules out is an error.
$(FLOORS)/ready: pyproject.toml .ci/floors.py | $(UV)
	$(UV) venv --quiet --clear --python .venvs/uv/bin/python $(FLOORS)
	$(PYTHON) .ci/floors.py > $(FLOORS)/pins.txt
	$(UV) pip install --quiet --python $(FLOORS) --constraints $(FLOORS)/pins.txt --editable ".[test]"
	touch $@

test-floors: $(FLOORS)/ready
	OMP_NUM_THREADS=1 $(FLOORS)/bin/pytest -q $(PYTEST_FLAGS)

# Resolve sbtrace and its extras beside Inspect and lm-eval, from metadata alone. Their newest
# releases are pinned first, because a resolver would otherwise go back to older ones that fit.
RESOLVE := $(UV) pip compile --quiet --upgrade --no-header --no-annotate --python .venvs/uv/bin/python
check-resolve: | $(UV)
	printf 'inspect-ai\nlm-eval[hf]\n' | $(RESOLVE) --no-deps --no-strip-extras - -o .venvs/newest.txt
	$(RESOLVE) --all-extras pyproject.toml .venvs/newest.txt -o .venvs/resolved.txt
	@echo "sbtrace resolves beside" $$(cat .venvs/newest.txt)

# This installs everything afresh in a temporary folder, and runs SmolLM2-135M there.
check-install:
	$(PYTHON) .ci/check_install.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
