PYTHON ?= python3
BASE := .venv/bin
DEV := .venv-dev/bin
PEERS := .venv-peers/bin

.PHONY: run test test-peers lint bench test-emulated

run: .venv/ready
	$(BASE)/sparse8 serve --example

test: .venv-dev/ready
	$(DEV)/pytest

test-peers: .venv-peers/ready
	$(PEERS)/pytest tests/peers

test-emulated: .venv-dev/ready
	tests/emulated/run

lint: .venv-dev/ready
	$(DEV)/ruff check
	$(DEV)/ruff format --check
	$(DEV)/mypy
	$(DEV)/lint-imports

bench: .venv-peers/ready
	$(PEERS)/python -m benchmarks.kernels

.venv/ready: PACKAGE = .
.venv-dev/ready: PACKAGE = .[test,lint]
.venv-peers/ready: PACKAGE = .[test,peers]
%/ready: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --editable '$(PACKAGE)'
	touch $@
