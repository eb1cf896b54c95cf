PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo test lint

demo: .venv/local.ready
	$(BIN)/plainloop run examples/support.py --model local "Where is order ORD-9911 and has it been paid?"

test: .venv/dev.ready
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

lint: .venv/dev.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/%.ready: pyproject.toml
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'plainloop needs Python 3.11 or newer: try make PYTHON=python3.13')"
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
