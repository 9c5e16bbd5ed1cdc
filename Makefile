MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
# cuda or tpu, to install JAX for that device.
EXTRAS ?=
PYTHON ?= python3.12

VENV := .venv
BIN := $(VENV)/bin
# A file's tests share servers and clusters, so each file stays in one process.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile -rfEs
FOLDERS := api bench cli cluster common config kernels protos scheduler worker

.PHONY: serve test test-cluster test-all lint protos docs constraints

serve: $(VENV)/installed-$(EXTRAS)
	@exec $(BIN)/podserve serve $(MODEL) $(ARGS)

test: $(VENV)/installed-dev
	$(PYTEST) -m "not full and not cluster" $(ARGS)

# One at a time: a cluster has many processes, and two that start together on few cores miss Ray's own deadlines.
test-cluster: $(VENV)/installed-dev
	$(BIN)/pytest -rfEs -m "cluster and not full" tests/e2e $(ARGS)

test-all: $(VENV)/installed-dev
	$(PYTEST) $(ARGS)

# mypy finds packages by folder name, so it runs beside a link named podserve.
lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python scripts/generate_protos.py --check
	$(BIN)/python scripts/generate_settings_page.py --check
	mkdir -p $(VENV)/mypy && ln -sfn "$(CURDIR)" $(VENV)/mypy/podserve
	cd $(VENV)/mypy && ../bin/mypy --config-file podserve/pyproject.toml $(FOLDERS:%=-p podserve.%)

protos: $(VENV)/installed-dev
	$(BIN)/python scripts/generate_protos.py

docs: $(VENV)/installed-dev
	$(BIN)/python scripts/generate_settings_page.py

# Pins what is installed. Upgrade a package with pip first.
constraints:
	$(BIN)/pip freeze --exclude-editable --exclude podserve > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null || { \
		echo "podserve needs Python 3.12, and '$(PYTHON)' is not one." >&2; \
		echo "Install it (with pyenv: pyenv install 3.12), or name it: make PYTHON=/path/to/python3.12" >&2; \
		exit 1; }
	$(PYTHON) -m venv $(VENV)

INSTALL = @echo "Installing into $(VENV). The first time takes a few minutes." && \
	$(BIN)/pip install --quiet --constraint constraints.txt --editable

$(VENV)/installed-: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) . && touch $@

# libtpu holds the TPU compiler, which runs on a CPU. Not every platform or package mirror has it.
$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	@$(BIN)/pip install --quiet --constraint constraints.txt libtpu || \
		echo "WARNING: libtpu could not be installed, so every test with the TPU compiler will be SKIPPED." >&2
	@touch $@

$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[$*]" && touch $@
