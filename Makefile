# A Mac's own python3 is 3.9, so take the first one that is new enough.
IS_NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
PYTHON ?= $(shell for each in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$each $(IS_NEW_ENOUGH) && echo $$each && exit; done; echo python3)
WORKERS ?= 6
BIN := .venv/bin
RUNNABLE := .venv/runnable
INSTALLED := .venv/installed
LOWEST := .venv-lowest
# The gateway, the store, the codec, rules, types, the command line with a real turn, and the sweep.
LOWEST_TESTS := tests/gateway/test_auth.py tests/backend/test_migrations.py \
	tests/protocol/test_link.py tests/protocol/test_request_checks.py tests/protocol/test_mcp.py \
	tests/cli/test_cli.py::test_the_three_formats_and_continuing_a_session \
	tests/permissions/test_rules.py tests/protocol/test_values.py tests/support/test_sweep.py \
	tests/api/test_answers.py::test_an_output_demands_all_that_its_author_wrote

.PHONY: run test lint format test-lowest test-sandbox test-agents test-cluster chaos soak bench clean

run: $(RUNNABLE)
	@$(BIN)/python examples/stop_and_continue.py

# More workers than cores, since tests often wait. Tests are handed out one by one, so no worker is
# left with a long tail. Each worker has its own PID namespace, so a sweep has few processes to read.
test: $(INSTALLED)
	$(BIN)/pytest --dist load --maxschedchunk 1 \
		--tx '$(WORKERS)*popen//python=tests/isolated.sh $(BIN)/python' $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/mypy --strict --platform darwin --cache-dir .mypy_cache/darwin

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

test-lowest: $(LOWEST)/installed
	tests/isolated.sh $(LOWEST)/bin/pytest -n 2 $(LOWEST_TESTS) $(ARGS)

# `test` skips those that use the network, since they may have only a loopback.
# The first command fails where bubblewrap cannot work, since the tests would only be skipped.
test-sandbox: $(INSTALLED)
	tests/real/offline.sh bwrap --unshare-all --ro-bind / / --proc /proc true
	tests/real/offline.sh $(BIN)/pytest -n 2 tests/sandbox tests/gateway/console/test_sandbox.py $(ARGS)

test-agents: $(INSTALLED)
	tests/real/install.sh
	tests/real/install.sh tests/bench peers
	tests/real/offline.sh $(BIN)/pytest -m agents -n 2 tests/real $(ARGS)

# Each of the four workers has a lab of its own, since the tests cut cables and kill hosts.
test-cluster: $(INSTALLED)
	tests/cluster/install.sh
	tests/real/install.sh
	$(BIN)/pytest -m cluster --dist worksteal \
		--tx '4*popen//python=tests/cluster/lab.sh $(CURDIR)/$(BIN)/python' tests/cluster $(ARGS)
	LAB_RELEASE=trixie $(BIN)/pytest -m cluster --dist worksteal \
		--tx '4*popen//python=tests/cluster/lab.sh $(CURDIR)/$(BIN)/python' tests/cluster/test_slurm.py $(ARGS)

chaos: $(INSTALLED)
	tests/isolated.sh $(BIN)/python -m tests.chaos $(ARGS)

soak: $(INSTALLED)
	tests/isolated.sh $(BIN)/python -m tests.chaos.soak $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m tests.bench $(ARGS)

clean:
	rm -rf .venv $(LOWEST) .tools dist .mypy_cache .pytest_cache .ruff_cache .hypothesis

# An environment of an older Python is made anew, since `venv` would keep its interpreter.
define make_venv
@$(PYTHON) $(IS_NEW_ENOUGH) || $(BIN)/python $(IS_NEW_ENOUGH) || { \
	echo "kandev-trio needs Python 3.11 or later, and $(PYTHON) is $$($(PYTHON) -V 2>&1)."; \
	echo "Install one (on a Mac: brew install python), or name it: make PYTHON=/path/to/python"; \
	exit 1; } >&2
@{ $(BIN)/python $(IS_NEW_ENOUGH) && test -x $(BIN)/pip; } || $(PYTHON) -m venv --clear .venv
endef

$(RUNNABLE): pyproject.toml
	$(make_venv)
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(INSTALLED): pyproject.toml
	$(make_venv)
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ $(RUNNABLE)

$(LOWEST)/installed: pyproject.toml tests/lowest.py
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python tests/lowest.py >$(LOWEST)/floors.txt
	$(LOWEST)/bin/pip install --quiet --no-compile --constraint $(LOWEST)/floors.txt --editable . \
		hypothesis pytest pytest-timeout pytest-trio pytest-xdist trio-websocket
	@touch $@
