PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
OUT ?= runs/reproduce

.PHONY: reproduce test test-slow bench lint docs

# For example: make reproduce OUT=runs/lichess ARGS="--games games.pgn.zst"
reproduce: .venv/.installed
	$(BIN)/maialens reproduce --out $(OUT) $(ARGS)

test: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/.installed-dev
	$(PYTEST) -m slow

# On a quiet machine. For example: make bench ARGS="forward levels --device cuda"
bench: .venv/.installed-dev
	$(BIN)/python -m tests.benchmarks $(ARGS)

# Runs the tutorials, and writes the manual and its notebooks to site/. To run only some of the
# tutorials: make docs ARGS="hooks why"
docs: .venv/.installed-dev
	$(BIN)/python -m docs.build $(ARGS)

# mypy names a package after its folder, so it gets `adapters/` under its import name.
lint: .venv/.installed-dev node_modules/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .venv/typed && ln -sfn $(CURDIR)/adapters .venv/typed/maialens_adapters
	MYPYPATH=.venv/typed $(BIN)/mypy -p maialens -p maialens_adapters
	$(BIN)/lint-imports
	npm run --silent lint

# Biome and TypeScript check the pages' JavaScript. Only `make lint` needs Node.
node_modules/.installed: package.json package-lock.json
	npm ci --no-audit --no-fund
	touch $@

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time, this takes a few minutes."
	$(INSTALL) --editable .
	touch $@

# The official packages are the tests' oracles. Their own pins would downgrade torch and chess.
.venv/.installed-dev: .venv/.installed
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps maia2 maia3-runtime==0.1.0 chessformer-lens==3.1 pyvene==0.1.8
	touch $@
