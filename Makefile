# Each target does all of its own set-up. docs/testing.md describes the tiers of tests.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# One thread for each test process, because the models are small.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest
# Whole files go to each process, in the order that tests/conftest.py gives them.
IN_PARALLEL := --dist loadfile --no-loadscope-reorder --numprocesses
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: run unit quick test lint luacheck redis chromium corpus chat-models mimi deploy-tools stock-clients

run: $(VENV)/.installed redis
	@exec $(BIN)/duplexfleet up $(ARGS)

unit: $(VENV)/.installed-dev
	$(PYTEST) $(IN_PARALLEL) 2 tests/unit $(ARGS)

quick: $(VENV)/.installed-dev redis
	$(PYTEST) tests/unit tests/integration $(ARGS)

# Three processes suit two cores, because many tests mostly wait.
test: lint redis chromium corpus chat-models mimi deploy-tools stock-clients
	$(PYTEST) $(IN_PARALLEL) 3 $(ARGS)

lint: $(VENV)/.installed-dev luacheck
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tests.support.luacheck

luacheck:
	@command -v luacheck >/dev/null || \
	if command -v brew >/dev/null; then brew install luacheck; \
	else $(SUDO) apt-get -qq update && $(SUDO) apt-get -qq install --yes --no-install-recommends lua-check; fi

redis: $(VENV)/.installed
	@$(BIN)/python -m duplexfleet_ops.launch.private_redis >/dev/null || \
	if command -v brew >/dev/null; then brew install redis; \
	else $(SUDO) apt-get update && $(SUDO) apt-get install --yes redis-server; fi

# For the playground's tests. CHROMIUM may name another.
chromium:
	@test -n "$$CHROMIUM" || command -v chromium >/dev/null || command -v chromium-browser >/dev/null || \
	command -v google-chrome >/dev/null || \
	{ $(SUDO) apt-get -qq update && $(SUDO) apt-get -qq install --yes --no-install-recommends chromium; }

# Human speech from Debian's packages (90 MB), for the tests and for `bench voice --quality`.
FETCH_CORPUS := $(BIN)/python -m duplexfleet_bench.quality.packages
corpus: $(VENV)/.installed
	@$(FETCH_CORPUS) || { $(SUDO) apt-get -qq update && $(FETCH_CORPUS); }

chat-models: $(VENV)/.installed-dev
	@$(BIN)/python -m tests.support.chat_models

# The real weights of the lockstep models' codec (385 MB).
mimi: $(VENV)/.installed-dev
	@$(BIN)/python -m tests.support.mimi_files

# kustomize, Docker Compose, promtool and npm, to check the deployment's files; curl and jq for the docs.
deploy-tools: $(VENV)/.installed
	@$(BIN)/python -m tests.e2e.deploy.tools

# Other people's clients of the realtime route, each in an environment of its own.
CLIENT_PINS := tests/e2e/clients/environments
stock-clients: $(foreach name,livekit pipecat agents agents-js,$(VENV)/clients/$(name)/.installed)

$(VENV)/clients/%/.installed: $(CLIENT_PINS)/%.txt | $(VENV)/.installed
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D)/bin/python install --quiet --no-deps --no-compile --requirement $<
	@touch $@

$(VENV)/clients/agents-js/.installed: $(wildcard $(CLIENT_PINS)/agents-js/*.json) | deploy-tools
	mkdir -p $(@D) && cp $^ $(@D)
	PATH="$(abspath $(VENV))/deploy-tools/nodejs/bin:$$PATH" npm ci --prefix $(@D) --silent --ignore-scripts --no-audit
	@touch $@

$(VENV)/.installed: pyproject.toml constraints.txt
	@echo "Installing into $(VENV); the first time takes a few minutes."
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable ".[all]"
	@touch $@

# vLLM-Omni and moshi are test oracles. They run without their own dependencies.
# vLLM-Omni's next release is pinned here, because constraints.txt can hold only one version.
# Triton, which interprets and compiles the GPU kernel, is kept apart: torch would load it in every test.
NEXT_OMNI := vllm-omni==0.32.0rc1
$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable ".[all,dev]"
	$(PIP) --no-deps --no-compile --upgrade --target $(VENV)/oracles moshi vllm-omni
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --upgrade --target $(VENV)/oracles/next $(NEXT_OMNI)
	$(PIP) --no-deps --no-compile --upgrade --target $(VENV)/triton 'triton; sys_platform == "linux"'
	@touch $@
