PYTHON ?= python3
FOLDER ?= examples/purchase
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-cluster cluster lint bench bench-cluster bench-tasks

# uv installs in seconds what takes pip a minute, and is itself installed by pip.
.venv/ready: pyproject.toml .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "retinue needs Python 3.14 or later. Try: make PYTHON=python3.14")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	@touch $@

demo: .venv/ready
	@sh examples/purchase/demo.sh

test: .venv/ready
	$(BIN)/pytest -n 2 -m 'not embedded and not cluster'
	$(BIN)/pytest -m embedded

test-cluster: .venv/ready
	$(BIN)/python dev/services.py
	$(BIN)/pytest -n 2 -m cluster

cluster: .venv/ready
	@exec $(BIN)/python dev/services.py $(FOLDER)

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-cluster: .venv/ready
	$(BIN)/python dev/services.py
	cd benchmarks && PYTHONPATH=../dev $(BIN)/python cluster.py $(ARGS)

bench-tasks: .venv/ready
	@$(BIN)/python benchmarks/tasks/run.py $(ARGS)

bench: .venv/ready
	cd benchmarks && ulimit -n 4096 && $(BIN)/python run.py $(ARGS)
