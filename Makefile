PYTHON ?= python3
VENV ?= .venv
OUT ?= runs/toxicity-$(shell date +%Y%m%d-%H%M%S)
BIN := $(VENV)/bin
OLDEST := $(VENV)/oldest
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
# Real training where transformers' versions differ most: caches, encoder-decoders, adapters and saving.
OLDEST_TESTS := \
	tests/test_floors.py \
	tests/agents/test_ppo.py::test_ppo_learns \
	tests/agents/test_algorithms.py::test_every_policy_gradient_learns \
	tests/agents/test_lora.py \
	tests/cli/test_check.py \
	tests/lm/test_lm.py \
	tests/supervised/test_supervised.py \
	tests/training/test_checkpoints.py

.PHONY: train test test-fast test-oldest lint docs install

train: $(VENV)/.installed
	$(BIN)/textenv train toxicity --out "$(OUT)"

test: $(VENV)/.installed-dev
	$(PYTEST)
	$(MAKE) test-oldest

test-fast: $(VENV)/.installed-dev
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow and not download"

# Plugins stay off: the newer packages in $(VENV) name some that their older versions lack.
test-oldest: $(OLDEST)/.installed
	TEXTENV_TEST_OLDEST=1 $(OLDEST)/bin/python -m pytest --disable-plugin-autoload $(OLDEST_TESTS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --cache-dir .mypy_cache/scripts --ignore-missing-imports $$(find benchmarks examples -name '*.py')
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/sphinx-build -W -E -q docs build/docs

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("textenv needs Python 3.11 or later: make PYTHON=..." if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# Without their requirements: gem-llm pins old versions of ours, and openenv-core brings a web interface.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --ignore-requires-python gem-llm openenv-core
	touch $@

# A light environment: it holds the floors, and finds torch and the test tools in $(VENV).
$(OLDEST)/.installed: constraints-oldest.txt $(VENV)/.installed-dev
	$(BIN)/python -m venv --clear --without-pip $(OLDEST)
	$(BIN)/python -c 'import site; print(*site.getsitepackages(), sep="\n")' \
		> "$$($(OLDEST)/bin/python -c 'import site; print(site.getsitepackages()[0])')/newest.pth"
	grep -v '^torch==' constraints-oldest.txt > $(OLDEST)/requirements.txt
	$(OLDEST)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts --requirement $(OLDEST)/requirements.txt
	touch $@
