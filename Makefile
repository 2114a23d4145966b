PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
RAY_JOBS := .venv/tools/ray-jobs

KILLS ?= 30
SEED ?= 0

.PHONY: demo test test-slow test-kills test-hosts test-cluster gpu lint install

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
	$(BIN)/pytest -m cluster

# With the Python that you name, which needs torch, timm and the light dependencies only.
gpu:
	$(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch finds no GPU")'
	$(PYTHON) -m pytest tests/training
	$(PYTHON) -m benchmarks.steps efficientnet_b0
	$(PYTHON) -m benchmarks.steps efficientnet_b0 --images 43444 --batch-sizes 180 --only ours

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# Beside the environment, so that the other tests keep the lighter Ray that users get.
$(RAY_JOBS)/installed: $(INSTALLED)
	rm -rf $(RAY_JOBS)
	mkdir -p $(RAY_JOBS)
	$(BIN)/pip install --constraint constraints.txt --prefix $(RAY_JOBS) --no-warn-script-location 'ray[default]'
	touch $@
