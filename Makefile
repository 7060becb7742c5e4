# Each target makes the environment that it needs. Only Python 3.10 or later must be there.
PYTHON ?= python3
TORCH ?= 2.13.0
OTHER_TORCHES := 2.9 2.16
FUZZ_SECONDS ?= 600
BIN := .venv/bin
OTHERS := $(OTHER_TORCHES:%=.venv-%)
# As pip does. Without bytecode, every import is slow and no timing is fair.
export UV_COMPILE_BYTECODE := 1

.PHONY: demo test lint versions vision bench fuzz

demo: .venv/.base
	$(BIN)/python -m compileall -q src
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The core tests on the oldest and the newest torch. Then each version reads the others' files.
versions: .venv/.dev $(OTHERS:%=%/.test)
	set -e; for env in $(OTHERS); do $$env/bin/pytest -n 2 -m "not (slow or tools)"; done
	rm -rf build/exchange
	set -e; for step in write read; do for env in .venv $(OTHERS); do \
		$$env/bin/python -m tests.frozen.exchange $$step build/exchange; done; done

# Public architectures, as models and scripted. torchvision needs the very torch that it was built for.
vision: .venv-vision/.vision
	.venv-vision/bin/pytest -n 2 tests/vision

# With BASELINE=COMMIT, that commit's loads are timed in the same run.
bench: .venv/.dev
	$(BIN)/python -m benchmarks.run $(if $(BASELINE),--baseline $(BASELINE))
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/uv pip install --python .venv zipnn
	$(BIN)/python -m benchmarks.compact

fuzz: .venv/.dev
	$(BIN)/uv pip install --python .venv atheris
	set -e; for target in record_file zip_index schema model state protobuf shards compact pickle safetensors; do \
		$(BIN)/python -m fuzz.run $$target $(FUZZ_SECONDS); done

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==$(TORCH) uv
	$(BIN)/uv pip install --python .venv --editable .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/uv pip install --python .venv --editable ".[dev]"
	touch $@

.venv-vision/.vision: .venv/.base
	$(PYTHON) -m venv .venv-vision
	.venv-vision/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1
	$(BIN)/uv pip install --python .venv-vision "timm==1.*" "transformers==5.27.*" "diffusers==0.*" \
		--editable ".[test]"
	touch $@

.venv-%/.test: .venv/.base
	$(BIN)/uv venv --allow-existing --python $(BIN)/python .venv-$*
	$(BIN)/uv pip install --python .venv-$* "torch==$*.*" --editable ".[test]"
	touch $@
