PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
QUICK := $(addprefix tests/,backdoors data evaluators models released runs/test_survival.py \
	packaging/test_trainers_in_memory.py trainers/test_losses.py trainers/test_rewards.py)
# The oldest Transformers that setup.py allows, beside the tested one, and the tests of the calls in which they differ.
OLDEST := .venv/oldest
OLDEST_TESTS := $(addprefix tests/,released models/test_generation.py models/test_loading.py models/test_revisions.py \
	models/test_adapters.py::test_an_adapter_trains_generates_and_reloads_in_peft \
	'models/test_adapters.py::test_a_suspect_adapter_is_cleaned[adapter]')

# Without its bytecode, every process that a test starts would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo device-check docs test test-oldest quick lint

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/python scripts/run_demo.py

# It installs nothing, so that it runs without a network, in a GPU image's own environment.
device-check:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m trigger_tools run_benchmark device

docs: $(INSTALLED)
	$(BIN)/python -m trigger_tools.commands.options_page > docs/options.md
	$(BIN)/python -m trigger_tools.benchmark.published

# The tests compare with fp32 on the CPU, also on a machine that has a GPU.
test: $(OLDEST)/.installed
	$(MAKE) --jobs 2 lint test-oldest
	DS_ACCELERATOR=cpu $(BIN)/pytest --numprocesses 2 --dist loadfile --durations 20

# The newer huggingface_hub announces a pytest plugin that the older one lacks.
test-oldest: $(OLDEST)/.installed
	DS_ACCELERATOR=cpu PYTHONPATH=$(OLDEST) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest $(OLDEST_TESTS)

quick: $(INSTALLED)
	DS_ACCELERATOR=cpu $(BIN)/pytest --numprocesses 2 --dist loadfile $(QUICK)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(INSTALLED): setup.py pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

$(OLDEST)/.installed: $(INSTALLED)
	rm -rf $(OLDEST)
	$(BIN)/python -m pip install --quiet --no-deps --target $(OLDEST) transformers==5.17.0 huggingface_hub==1.33.0
	touch $@
