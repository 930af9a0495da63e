PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
INSTALL = test -x $(BIN)/python || $(PYTHON) -m venv $(VENV); \
	$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable

.PHONY: install demo docs reference lint compiled pytest quick test lowest

install: $(VENV)/.installed

$(VENV)/.installed: setup.cfg $(CONSTRAINTS)
	$(INSTALL) '.[annotate,deepspeed,dicom,search,onnx,s3,tables,docs,dev]'
	touch $@ $(VENV)/.core

$(VENV)/.core: setup.cfg $(CONSTRAINTS)
	$(INSTALL) .
	touch $@

demo: $(VENV)/.core
	$(BIN)/conceptry demo

docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

reference: install
	$(BIN)/python tests/tools/api_reference.py
	$(BIN)/python tests/tools/command_reference.py
	$(BIN)/python tests/tools/config_reference.py

lint: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Or each process that a test starts might compile the source again.
compiled: install
	$(BIN)/python -m compileall -q conceptry shards trainer tune

# Three for two cores: the tests of clusters spend much of their time waiting.
pytest: compiled
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(SELECTION)

quick: install
	$(MAKE) --jobs 2 --keep-going lint pytest SELECTION="-m 'not slow'"

test: install
	$(MAKE) --jobs 2 --keep-going lint pytest
	@if nvidia-smi --list-gpus > /dev/null 2>&1; then $(BIN)/pytest -m gpu; fi

# `make quick` in an environment of its own, with each `>=` of setup.cfg as `==`.
lowest: .venv-lowest/constraints.txt
	$(MAKE) quick VENV=.venv-lowest CONSTRAINTS=$<

.venv-lowest/constraints.txt: setup.cfg constraints.txt
	mkdir -p $(@D)
	sed -nE 's/^ +([a-z0-9-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' setup.cfg > $@
	grep -E '^(mkdocs|mkdocs-material|mypy|ruff)==' constraints.txt >> $@
