PYTHON ?= python3
VENV ?= .venv
PROMPT = Why is the sky blue? Answer in two sentences.
# One more than CI has cores, since tests often wait for their servers.
JOBS ?= 3

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# Some images set this. Each of the tests' hundreds of processes would then compile its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run install test lint stubs pins

# `make run MODEL=hf:OWNER/REPO PROMPT="..."` asks another model, or another question.
run: export GGUFLEET_PROMPT := $(value PROMPT)
run: install
	@$(BIN)/ggufleet run $(if $(MODEL),"$(MODEL)") --max-tokens 256

install: $(VENV)/installed
	@$(BIN)/python scripts/install_cuda.py || echo "Until then, ggufleet runs on the CPU." >&2

# Files run in their own order, so that a job starts a folder's shared servers only once.
test: install $(VENV)/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror kernels/ggufleet_kernels/cuda/src/*
	$(BIN)/mypy --strict
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	$(BIN)/python scripts/generate_stubs.py --check

stubs: $(VENV)/installed-dev
	$(BIN)/python scripts/generate_stubs.py
	$(BIN)/python scripts/generate_chart_schema.py

# The images' requirements. `make pins UV=--upgrade` also moves the pins that could stay.
PIN = $(BIN)/uv pip compile pyproject.toml --quiet --no-annotate --custom-compile-command "make pins" \
	--python-version 3.11 --python-platform x86_64-manylinux_2_36 $(UV)
pins: $(VENV)/installed
	@$(PIP) uv
	$(PIN) --extra cuda --output-file worker/requirements.txt
	$(PIN) --constraints worker/requirements.txt --no-emit-package llvmlite \
		--output-file coordinator/requirements.txt
	$(PIN) --extra cuda12 --constraints coordinator/requirements.txt \
		--output-file worker/requirements-cuda12.txt

$(VENV)/installed: pyproject.toml
	@echo "Installing ggufleet in $(VENV)" >&2
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(PIP) "pip>=25.1"
	@$(PIP) --editable .
	@touch $@

# The tests import little of these packages, so compiling them all would only cost time.
$(VENV)/installed-dev: $(VENV)/installed
	@echo "Installing the development tools in $(VENV)" >&2
	@$(PIP) --no-compile --editable . --group dev
	@$(PIP) --no-compile --no-deps --group vocabularies
	@touch $@
