PYTHON ?= python3
PYTEST_OPTIONS ?=
BIN = .venv/bin

.PHONY: test demo lint check-style check-format check-types check-layers

test: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not ci and not gpu" $(PYTEST_OPTIONS)

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

lint: check-style check-format check-types check-layers

check-style: .venv/installed
	$(BIN)/ruff check .

check-format: .venv/installed
	$(BIN)/ruff format --check .

check-types: .venv/installed
	$(BIN)/mypy

check-layers: .venv/installed
	$(BIN)/lint-imports

.venv/installed: EXTRA = dev
.venv-demo/installed: EXTRA = demo
.venv/installed .venv-demo/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("redkiln needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$(EXTRA)]"
	touch $@
