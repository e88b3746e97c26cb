PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
SERVERS := $(VENV)/servers

.PHONY: install demo docs bench test test-fast test-gpu test-long test-oldest test-newest lint wheel-check

install: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# An S3 server for the tests. Those that need it skip without it.
$(SERVERS): | $(READY)
	-! command -v micromamba >/dev/null || \
		micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge seaweedfs

demo: $(READY)
	$(BIN)/raytrain submit task=vqa --workers 8

docs: $(READY)
	$(BIN)/python -m raytrain.cli.display.reference >docs/settings.md

bench: $(READY)
	$(BIN)/python benchmarks/bench.py $(ARGS)

test: $(READY) $(SERVERS)
	$(BIN)/pytest -n 3 --dist worksteal -m 'not long'

test-long: $(READY) $(SERVERS)
	$(BIN)/pytest -n 2 --dist loadgroup -m long

test-fast: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal --fast

test-gpu: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 12 --dist worksteal --gpu -m 'gpu or real_gpu'

# The promises at either end of the version ranges. They download several GB, so CI leaves them out.
test-oldest test-newest: test-%:
	bash .ci/test-versions $* $(VENV)/$* $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

wheel-check: $(READY)
	bash .ci/wheel-check $(BIN)/python
