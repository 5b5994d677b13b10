PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: run test lint format test-agents chaos soak bench clean

run: $(INSTALLED)
	@$(BIN)/python examples/stop_and_continue.py

test: $(INSTALLED)
	$(BIN)/pytest -n 4 $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

test-agents: $(INSTALLED)
	tests/real/install.sh
	tests/real/offline.sh $(BIN)/pytest -m agents -n 2 tests/real $(ARGS)

chaos: $(INSTALLED)
	tests/isolated.sh $(BIN)/python -m tests.chaos $(ARGS)

soak: $(INSTALLED)
	tests/isolated.sh $(BIN)/python -m tests.chaos.soak $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m tests.bench $(ARGS)

clean:
	rm -rf .venv .tools dist .mypy_cache .pytest_cache .ruff_cache .hypothesis

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@
