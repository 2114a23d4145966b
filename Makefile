# Any Python will do: uv finds or fetches the one in .python-version. Only `make gpu` runs on this one.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
RAY_JOBS := .venv/tools/ray-jobs

OWN_UV := .tools/uv/bin/uv
UV := $(shell command -v uv || echo $(OWN_UV))
NEEDS_UV := $(filter $(OWN_UV),$(UV))
# Without bytecode, importing torch takes twice as long wherever Python may not write it later.
INSTALL := "$(UV)" pip install --compile-bytecode

# What GPU images ship, and what they lack of the libraries that one trial and its tests import.
GPU_PYTHON := 3.12
GPU_IMAGE_HAS := torch==2.11.* torchvision timm filelock huggingface_hub hypothesis opencv-python-headless \
	psutil pytest pytest-timeout rich scikit-learn typer
GPU_IMAGE_LACKS := jsonschema pillow-heif platformdirs pydantic ruamel.yaml
GPU_MACHINE ?= x86_64
GPU_WHEELS := .gpu-wheels
GPU_ENV := .tools/gpu-image

KILLS ?= 30
SEED ?= 0

.PHONY: demo test test-slow test-kills test-hosts test-cluster test-gpu-image gpu gpu-wheels lint install constraints docs

demo: $(INSTALLED)
	$(BIN)/orchestrate sweep demo

test: lint
	$(BIN)/pytest

test-slow: $(INSTALLED)
	tests/install-packages.sh chromium texlive-latex-base texlive-latex-recommended poppler-utils strace util-linux
	$(BIN)/pytest -m slow --ignore tests/sweeps/test_campaign.py

test-kills: $(INSTALLED)
	KILLS=$(KILLS) SEED=$(SEED) $(BIN)/pytest -m slow -s tests/sweeps/test_campaign.py

# These two need root, for the test hosts' namespaces.
test-hosts: $(INSTALLED)
	tests/install-packages.sh iproute2 util-linux
	$(BIN)/pytest -m cluster tests/cluster/test_three_hosts.py

test-cluster: $(RAY_JOBS)/installed
	tests/install-packages.sh iproute2 util-linux procps openssh-client openssh-server rsync
	tests/cluster/install-validators.sh
	UV="$(UV)" $(BIN)/pytest -m cluster

# `make gpu` and the tests of study/ and data/, on a CPU, with a GPU image's Python and libraries.
test-gpu-image: $(GPU_ENV)/installed gpu-wheels
	$(MAKE) gpu PYTHON=$(GPU_ENV)/bin/python GPU_CHECK=true GPU_BENCHMARK=--help \
		GPU_TESTS="tests/training tests/study tests/data"

# Runs from the checkout and installs nothing into $(PYTHON). Without an index, run `make gpu-wheels` elsewhere first.
GPU_CHECK = $(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch finds no GPU")'
GPU_TESTS := tests/training
gpu: export PYTHONPATH := $(CURDIR)/.tools/gpu-wheels$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	$(GPU_CHECK)
	rm -rf .tools/gpu-wheels
	test ! -d $(GPU_WHEELS) || $(PYTHON) -m pip install --quiet --no-index --no-deps --target .tools/gpu-wheels $(GPU_WHEELS)/*.whl
	$(PYTHON) -m pytest $(GPU_TESTS)
	$(PYTHON) -m benchmarks.steps $(GPU_BENCHMARK)

gpu-wheels:
	rm -rf $(GPU_WHEELS)
	$(PYTHON) -m pip download --quiet --dest $(GPU_WHEELS) --constraint constraints.txt --only-binary :all: \
		--python-version $(GPU_PYTHON) $(foreach tag,2014 _2_27 _2_28,--platform manylinux$(tag)_$(GPU_MACHINE)) \
		$(GPU_IMAGE_LACKS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

# What is written from the code's own descriptions.
docs: $(INSTALLED)
	$(BIN)/python docs/reference.py > docs/reference.md
	$(BIN)/orchestrate schema > searchspaces/study.schema.json

# Moves every library to its latest release. The pins hold on every platform.
constraints: | $(NEEDS_UV)
	"$(UV)" pip compile pyproject.toml --quiet --upgrade --universal --all-extras --group deployment \
		--no-annotate --custom-compile-command 'make constraints' --output-file constraints.txt

$(INSTALLED): pyproject.toml constraints.txt .python-version | $(NEEDS_UV)
	$(BIN)/python --version 2> /dev/null | grep -qF " $$(cat .python-version)." || "$(UV)" venv --clear --seed .venv
	$(INSTALL) --python $(BIN)/python --constraint constraints.txt --editable '.[dev]'
	touch $@

# Outside the checkout, because there pyenv would insist on the Python in .python-version.
$(OWN_UV):
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.tools/uv"
	.tools/uv/bin/python -m pip install --quiet uv

# Beside the environment, so that the other tests keep the lighter Ray that users get.
$(RAY_JOBS)/installed: $(INSTALLED) | $(NEEDS_UV)
	rm -rf $(RAY_JOBS)
	$(INSTALL) --python $(BIN)/python --constraint constraints.txt --prefix $(RAY_JOBS) 'ray[default]'
	touch $@

$(GPU_ENV)/installed: Makefile | $(NEEDS_UV)
	PYENV_VERSION=$(GPU_PYTHON) "$(UV)" venv --clear --seed --no-project --python $(GPU_PYTHON) $(GPU_ENV)
	"$(UV)" pip install --python $(GPU_ENV)/bin/python $(foreach package,$(GPU_IMAGE_HAS),'$(package)')
	touch $@
