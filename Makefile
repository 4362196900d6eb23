# Every target sets up what it needs, in $(VENV) unless it says otherwise.
PYTHON ?= python3
VENV ?= .venv
# Empty, to take the newest versions that pyproject.toml allows.
LOCK ?= requirements.lock

BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check $(if $(LOCK),--constraint $(LOCK)) --editable
# Many tests wait for other processes, so three workers keep two cores busy.
PYTEST := $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

.PHONY: quickstart test test-pod test-all test-gpu test-newest test-libraries test-verifiers tpu-compiler lint
.PHONY: reference libraries docs lock

quickstart: $(VENV)/.base
	JAX_PLATFORMS=cpu $(BIN)/jaxrl train --config=configs/quickstart.py --workdir=runs/quickstart

test: $(VENV)/.dev tpu-compiler
	$(PYTEST) -m "not slow"

# A part of `make test`.
test-pod: $(VENV)/.dev tpu-compiler
	$(PYTEST) -m "pod and not slow"

# The TPU compiler exists for x86 Linux only, and not every index offers it. Few tests need it.
tpu-compiler: $(VENV)/.dev
	@if $(BIN)/pip index versions libtpu >/dev/null 2>&1; then $(MAKE) $(VENV)/.tpu; else \
	  echo "WARNING: pip is offered no libtpu. Unless it is installed, nothing is compiled for a TPU."; fi

test-all: reference libraries $(VENV)/.tpu
	$(BIN)/pytest

# It installs nothing, since a machine with a GPU has its own JAX: $(PYTHON) must have jaxrl's
# dependencies, as after `pip install '.[cuda]'`.
test-gpu:
	$(PYTHON) -m benchmarks.gpu_check $(GPU_CHECK_FLAGS)

# The lock file hides a new release that breaks `pip install .`. This installs on Python 3.12
# in a temporary folder, without the lock file, and trains a step.
test-newest:
	.ci/newest.sh

# A part of `make test` once the libraries are installed.
test-libraries: libraries
	JAXRL_TEST_NEEDS_LIBRARIES='agents langchain langchain_openai reasoning_gym' $(BIN)/pytest tests/libraries

test-verifiers: $(VENV)/.verifiers
	JAXRL_TEST_NEEDS_LIBRARIES=verifiers $(VENV)/verifiers/bin/python -m pytest tests/libraries/test_verifiers.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PyTorch and transformers, which some tests compare with. It is a large download.
reference: $(VENV)/.dev $(VENV)/.reference

# openai-agents, LangChain and reasoning-gym, which some tests train with.
libraries: $(VENV)/.dev $(VENV)/.libraries

docs: $(VENV)/.base
	$(BIN)/python -m jaxrl.config.reference > docs/settings.md

lock: reference libraries $(VENV)/.tpu
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip | sed 's/+.*//' > requirements.lock
	$(BIN)/pip list --format=freeze --path $(VENV)/gpu-compiler --exclude nvidia-cudnn-cu13 >> requirements.lock

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxrl needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml $(LOCK) | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.dev $(VENV)/.reference $(VENV)/.libraries $(VENV)/.tpu: $(VENV)/.%: pyproject.toml $(LOCK) | $(BIN)/pip
	$(INSTALL) '.[$*]'
	@touch $@

# verifiers contradicts the lock file and openai-agents on `openai` and `mcp`. So it gets an
# environment that takes all the other packages from $(VENV).
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(VENV)/.verifiers: $(VENV)/.dev
	$(BIN)/python -m venv --clear $(VENV)/verifiers
	$(BIN)/python $(SITE_PACKAGES) > "$$($(VENV)/verifiers/bin/python $(SITE_PACKAGES))/shared.pth"
	$(VENV)/verifiers/bin/pip install --quiet --disable-pip-version-check --no-warn-conflicts --editable '.[verifiers]'
	@touch $@

# As much of the `cuda` extra as the tests need to compile for an H100, on Linux. It has a folder of
# its own, because JAX prints errors when it finds the plugin without the rest of CUDA.
# cuDNN is pinned here and not in the lock, where it would contradict PyTorch's own pin.
.PHONY: gpu-compiler
gpu-compiler lock: $(VENV)/.gpu-compiler
$(VENV)/.gpu-compiler: $(VENV)/.dev
	rm -rf $(VENV)/gpu-compiler
	jaxlib=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	  $(BIN)/pip install --quiet --no-deps --target $(VENV)/gpu-compiler $(if $(LOCK),--constraint $(LOCK)) \
	  jax-cuda13-plugin==$$jaxlib jax-cuda13-pjrt==$$jaxlib nvidia-cuda-nvcc nvidia-nvvm nvidia-cudnn-cu13==9.29.0.40
	@touch $@
