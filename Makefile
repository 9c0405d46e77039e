PYTHON ?= python3
BIN := .venv/bin
COMPOSE ?= docker compose
INSTALL ?= $(BIN)/pip install --disable-pip-version-check --no-compile

.PHONY: demo serve test test-all test-slow test-node test-lts lint bench up down

demo: .venv/demo.installed
	$(BIN)/loopwatch demo $(ARGS)

serve: .venv/server.installed
	$(BIN)/loopwatch serve $(ARGS)

# A third worker keeps two cores busy while a test waits for a server.
# The tests start hundreds of processes, and without bytecode each would compile all that it imports.
PYTEST = env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

test: .venv/dev.installed
	$(PYTEST) -m "not slow" $(ARGS)

test-all: test test-node test-slow test-lts

# Packaging, browsers, killed processes, other versions of the OpenTelemetry SDK, and other tests that take long.
test-slow: .venv/dev.installed .venv-litellm/installed
	$(PYTEST) -m slow $(ARGS)

# These tests again, with the oldest ClickHouse that Loopwatch runs on, behind nginx. Its stand-in runs one query at a
# time, so a rule that is meant to time out would look like a hang. Slack's update limit only repeats other tests' queries.
LTS_TESTS = tests/collector/test_{store,migrations,erasure,repeated_content}.py tests/alerts/rules \
	tests/alerts/test_{size_limit,blind_spots,stopping,quieting,redeliveries,live_runs,threads,clearing}.py tests/product/test_{order_changes,import}.py \
	tests/dashboards/test_{pages,queries,search,problems,people,mcp,channel_status,cost_views,ranges,budget_pages,one_state}.py \
	tests/dashboards/test_{fix_checks,in_common,evidence}.py
test-lts: SHELL := bash
test-lts: .venv/dev.installed .venv-lts/chdb
	LOOPWATCH_TEST_LTS_ENGINE=$(CURDIR)/.venv-lts $(PYTEST) \
		-k "not embedded and not Timeout and not update_limit" $(LTS_TESTS) $(ARGS)

# The TypeScript package's linter, type checker and tests. Its tests against a real server are among the slow ones.
test-node: clients/typescript/node_modules/.installed
	cd clients/typescript && npm run lint && npm test

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: .venv/dev.installed .venv-litellm/installed
	$(BIN)/python -m bench $(ARGS)

up: .env
	@touch loopwatch.yaml
	$(COMPOSE) up --build --detach --wait
	@echo
	@echo "Open http://127.0.0.1:4318 and log in with this token:"
	@sed -n 's/^LOOPWATCH_ADMIN_TOKEN=/  /p' .env
	@echo "Give each agent:"
	@sed -n 's/^LOOPWATCH_INGEST_TOKEN=/  &/p' .env

down:
	$(COMPOSE) down

# Secrets that are already in the file stay as they are.
.PHONY: .env
.env:
	@umask 077 && touch .env && chmod 600 .env
	@for name in CLICKHOUSE_PASSWORD LOOPWATCH_INGEST_TOKEN LOOPWATCH_ADMIN_TOKEN; do \
		grep -q "^$$name=." .env || { \
			[ -z "$$(tail -c 1 .env)" ] || echo; \
			echo "$$name=$$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"; \
		} >> .env; \
	done

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Loopwatch needs Python 3.11 or later; try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@

clients/typescript/node_modules/.installed: clients/typescript/package.json clients/typescript/package-lock.json
	cd clients/typescript && npm ci --loglevel=error
	@touch $@

# This chDB is ClickHouse 25.8 LTS. Only the tests' stand-in for a server imports it.
.venv-lts/chdb: | $(BIN)/pip
	$(INSTALL) --quiet --target .venv-lts chdb==4.0.1

# The LiteLLM proxy pins packages that the other tests need in other versions, so it has its own environment.
.venv-litellm/installed: pyproject.toml constraints-litellm.txt | .venv/dev.installed
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-litellm
	$(BIN)/uv pip install --quiet --python .venv-litellm/bin/python --constraint constraints-litellm.txt \
		'litellm[proxy]' --editable '.[litellm]'
	@# Compiles what a proxy imports once, and not in each of the proxies that start together.
	env -u PYTHONDONTWRITEBYTECODE LITELLM_LOCAL_MODEL_COST_MAP=True .venv-litellm/bin/python -c 'import litellm.proxy.proxy_server'
	@touch $@
