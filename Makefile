PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: run test lint format test-agents clean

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

clean:
	rm -rf .venv .tools dist .mypy_cache .pytest_cache .ruff_cache .hypothesis

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@
