# `make run` and `make test` each do all of their own set-up.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Three files at a time, each with one thread: the models are small, and many tests mostly wait.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: run test quick lint redis chromium deploy-tools

run: $(VENV)/.installed redis
	@exec $(BIN)/duplexfleet up $(ARGS)

test: lint redis chromium deploy-tools
	$(PYTEST) $(ARGS)

quick: lint redis chromium deploy-tools
	$(PYTEST) -m "not slow" $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

redis: $(VENV)/.installed
	@$(BIN)/python -m duplexfleet_ops.launch.private_redis >/dev/null || \
	if command -v brew >/dev/null; then brew install redis; \
	else $(SUDO) apt-get update && $(SUDO) apt-get install --yes redis-server; fi

# For the playground's tests. CHROMIUM may name another.
chromium:
	@test -n "$$CHROMIUM" || command -v chromium >/dev/null || command -v chromium-browser >/dev/null || \
	command -v google-chrome >/dev/null || \
	{ $(SUDO) apt-get -qq update && $(SUDO) apt-get -qq install --yes --no-install-recommends chromium; }

# kustomize, Docker Compose and promtool, which check the deployment's files; curl and jq for the docs.
deploy-tools: $(VENV)/.installed
	@$(BIN)/python -m tests.deploy.tools

$(VENV)/.installed: pyproject.toml constraints.txt
	@echo "Installing into $(VENV); the first time takes a few minutes."
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable ".[all]"
	@touch $@

# vLLM-Omni and moshi are test oracles. They run without their own dependencies.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable ".[all,dev]"
	$(PIP) --no-deps --no-compile --upgrade --target $(VENV)/oracles moshi vllm-omni
	@touch $@
