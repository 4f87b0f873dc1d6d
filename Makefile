PYTHON ?= python3
FOLDER ?= examples/purchase
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-embedded test-cluster test-lowest constraints cluster lint bench bench-cluster bench-tasks

# uv installs in seconds what takes pip a minute, and is itself installed by pip.
.venv/ready: pyproject.toml constraints.txt .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "retinue needs Python 3.14 or later. Try: make PYTHON=python3.14")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraints constraints.txt --editable '.[dev]'
	@touch $@

demo: .venv/ready
	@sh examples/purchase/demo.sh

test: .venv/ready
	$(BIN)/pytest -n 4 --dist worksteal -m 'not embedded and not cluster'

test-embedded: .venv/ready
	$(BIN)/pytest -m embedded

# The tests again, on the oldest release of each library that pyproject.toml allows.
test-lowest: .venv/ready
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip compile --quiet --resolution lowest-direct --extra all --no-deps pyproject.toml -o .venv/lowest/pins.txt
	$(BIN)/uv pip install --quiet --python .venv/lowest --constraints .venv/lowest/pins.txt --editable '.[dev]'
	.venv/lowest/bin/pytest -n 4 --dist worksteal -m 'not embedded and not cluster'

# Moves every pin to the newest release.
constraints:
	$(BIN)/uv pip compile --quiet --upgrade --no-header --no-annotate --extra dev pyproject.toml -o constraints.txt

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
	$(BIN)/deptry src

bench-cluster: .venv/ready
	$(BIN)/python dev/services.py
	cd benchmarks && PYTHONPATH=../dev $(BIN)/python cluster.py $(ARGS)

bench-tasks: .venv/ready
	@$(BIN)/python benchmarks/tasks/run.py $(ARGS)

bench: .venv/ready
	cd benchmarks && ulimit -n 4096 && $(BIN)/python run.py $(ARGS)
