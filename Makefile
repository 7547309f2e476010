# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
BASE := .venv/bin
DEV := .venv-dev/bin
PEERS := .venv-peers/bin
DEPLOY := .venv-deploy/bin
PROGRAMS := .cache/programs
FLOORS := build/floors.txt
# These start many servers, which takes as long as all of `make test`.
SERVER_TESTS := tests/service tests/release tests/examples
# What the targets for other versions of the dependencies run. TESTS=... runs others.
LOWEST_TESTS := tests/release
TORCH_TESTS := $(addprefix tests/peers/test_,torch_adapter.py saved_modules.py hugging_face.py)

.PHONY: run kernels test test-server lint test-peers test-paths test-paths-quick test-emulated test-neon \
	test-install test-lowest test-lowest-extras test-newest-torch test-container test-cluster \
	test-churn soak bench bench-models bench-http bench-overload bench-accuracy cost-table lock

run: .venv/ready
	$(BASE)/sparse8 serve --example

# Once, or each process of the tests would compile them.
kernels: .venv-dev/ready
	$(DEV)/python -c 'import sparse8.kernels; sparse8.kernels.warm_up()'

test: kernels
	$(DEV)/pytest --numprocesses=3 --dist=loadfile $(addprefix --ignore=,$(SERVER_TESTS))

test-server: kernels
	$(DEV)/pytest --numprocesses=3 --dist=loadfile $(SERVER_TESTS)

lint: .venv-dev/ready
	$(DEV)/ruff check
	$(DEV)/ruff format --check
	$(DEV)/mypy
	$(DEV)/lint-imports

# Needs Chromium, a JDK and micromamba.
test-peers: .venv-peers/ready $(PROGRAMS)/ready
	PATH="$(CURDIR)/$(PROGRAMS)/bin:$$PATH" $(PEERS)/pytest tests/peers

test-paths: .venv-dev/ready
	$(DEV)/pytest tests/emulated -k 'not quick'

test-paths-quick: .venv-dev/ready
	$(DEV)/pytest tests/emulated -k quick

test-emulated: .venv-dev/ready
	tests/emulated/run $(CPUS)

# Each layout and kernel on one shape, the float stages and PyTorch's answers. The rest takes long.
test-neon: .venv-dev/ready
	PYTEST_ADDOPTS="-k 'past_a_band or extreme_products or equal_pytorch or every_path_agrees or exponential'" \
		tests/emulated/run neon

test-install: kernels
	$(DEV)/pytest tests/install

# The lowest versions that pyproject.toml allows. Needs Linux and micromamba, for S3.
test-lowest: .venv-lowest/ready $(PROGRAMS)/ready
	.venv-lowest/bin/pytest $(or $(TESTS),$(LOWEST_TESTS))
	PATH="$(CURDIR)/$(PROGRAMS)/bin:$$PATH" tests/cluster/isolated \
		.venv-lowest/bin/pytest tests/cluster/test_s3.py

test-lowest-extras: .venv-lowest-extras/ready
	.venv-lowest-extras/bin/pytest $(or $(TESTS),$(TORCH_TESTS))

# Delete its environment first, to take a release that has come out since.
test-newest-torch: .venv-newest-torch/ready
	.venv-newest-torch/bin/pytest $(or $(TESTS),$(TORCH_TESTS))

# Needs a Docker engine, or else root, buildah and debootstrap.
test-container: .venv-deploy/ready
	$(DEPLOY)/pytest tests/container

# Needs Linux, nginx and micromamba.
test-cluster: .venv-deploy/ready $(PROGRAMS)/ready
	PATH="$(CURDIR)/$(PROGRAMS)/bin:$$PATH" tests/cluster/isolated $(DEPLOY)/pytest tests/cluster

# 300 swaps and 20 killed workers under load. `make test-server` has a small version.
test-churn: .venv-dev/ready
	$(DEV)/python -m tests.service.workers.churn

# Needs Linux. It takes a long time, so CI leaves it out.
soak: .venv-dev/ready
	$(DEV)/pytest tests/soak --capture=no --timeout=0

bench: .venv-peers/ready
	$(PEERS)/python -m benchmarks.kernels $(OPTIONS)

bench-models: .venv-peers/ready
	$(PEERS)/python -m benchmarks.models $(OPTIONS)

bench-http: .venv-peers/ready
	$(PEERS)/python -m benchmarks.http

bench-overload: .venv-dev/ready
	$(DEV)/python -m benchmarks.overload

bench-accuracy: .venv-peers/ready
	$(PEERS)/python -m benchmarks.accuracy $(OPTIONS)

# The prices that guide pruning, for this CPU path. SPARSE8_ISA=... picks another.
cost-table: .venv-dev/ready
	$(DEV)/python -m benchmarks.costs

# Keeps the pins that still fit. Delete the file first to take the newest of everything.
lock: .venv-deploy/ready
	$(DEPLOY)/uv pip compile pyproject.toml --quiet --universal --python-version 3.11 \
		--no-annotate --custom-compile-command 'make lock' --output-file docker/requirements.lock

$(PROGRAMS)/ready: Makefile
	rm -rf $(PROGRAMS)
	micromamba create --quiet --yes --prefix '$(CURDIR)/$(PROGRAMS)' --channel conda-forge \
		'seaweedfs>=4.18' prometheus grpcurl
	touch $@

$(FLOORS): pyproject.toml
	mkdir -p $(@D)
	$(PYTHON) tests/install/floors.py >$@

.DELETE_ON_ERROR:

.venv/ready: PACKAGE = .
.venv-dev/ready: PACKAGE = .[test,lint]
.venv-peers/ready: PACKAGE = .[test,peers]
# Without their dependencies, OpenVINO and NNCF have no telemetry.
.venv-peers/ready: ALONE = openvino nncf
.venv-deploy/ready: PACKAGE = .[test,ray,deploy]
.venv-lowest/ready: PACKAGE = .[test]
.venv-lowest-extras/ready: PACKAGE = .[test,plot,torch]
.venv-lowest/ready .venv-lowest-extras/ready: PINS = --constraint $(FLOORS)
.venv-lowest/ready .venv-lowest-extras/ready: $(FLOORS)
.venv-newest-torch/ready: PACKAGE = .[test,torch]
%/ready: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet $(PINS) --editable '$(PACKAGE)'
	$(if $(ALONE),$*/bin/pip install --quiet --no-deps $(ALONE))
	touch $@
