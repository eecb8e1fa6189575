PYTHON ?= python3
VENV ?= .venv
OUT ?= runs/toxicity-$(shell date +%Y%m%d-%H%M%S)
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install
OLDEST := $(VENV)/oldest
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
# Real training where transformers' versions differ most: caches, encoder-decoders, adapters and saving.
# And the code that leans on pydantic and tenacity.
OLDEST_TESTS := \
	tests/test_floors.py \
	tests/agents/test_algorithms.py::test_every_policy_gradient_learns \
	tests/agents/test_lora.py::test_only_the_adapter_learns_and_the_reference_shares_the_rest \
	tests/agents/test_lora.py::test_both_exports_load_without_textenv_and_change_nothing \
	tests/cli/test_check.py::test_check_and_one_ppo_update_pass_on_every_family \
	tests/config/test_options.py \
	tests/lm/test_lm.py \
	tests/scorers/test_http_scorer.py::test_a_passing_fault_is_retried_with_backoff \
	tests/supervised/test_supervised.py::test_sft_learns_the_mean_over_answer_and_stop_tokens_alone \
	tests/supervised/test_supervised.py::test_the_exported_reward_model_scores_as_in_training_and_has_learned \
	tests/training/test_checkpoints.py

.PHONY: train test test-pinned test-fast test-oldest lint docs install install-dev

train: $(VENV)/.installed
	$(BIN)/textenv train toxicity --out "$(OUT)"

test: test-pinned test-oldest

test-pinned: $(VENV)/.installed-dev
	$(PYTEST)

test-fast: $(VENV)/.installed-dev
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow and not download"

# Plugins stay off: the newer packages in $(VENV) name some that their older versions lack.
test-oldest: $(OLDEST)/.installed
	TEXTENV_TEST_OLDEST=1 $(OLDEST)/bin/python -m pytest --disable-plugin-autoload $(OLDEST_TESTS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy $$(find benchmarks examples -name '*.py')
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/sphinx-build -W -E -q docs build/docs

install: $(VENV)/.installed

install-dev: $(VENV)/.installed-dev

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("textenv needs Python 3.11 or later: make PYTHON=..." if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --quiet --constraint constraints.txt torch
	$(INSTALL) --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --quiet --constraint constraints.txt --editable '.[dev]'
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
