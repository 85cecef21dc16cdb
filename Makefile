PYTHON ?= python3
DEMO := .venv-demo
DEV := .venv

.PHONY: demo test test-slow lint bench

demo: $(DEMO)/installed
	$(DEMO)/bin/repertory demo $(if $(MODEL),--model $(MODEL))

test: $(DEV)/installed
	$(DEV)/bin/python -m pytest -q -n auto --maxprocesses 4 -m "not slow"

# Real kills, PostgreSQL, Ray, Chromium and a live model. What is absent is skipped, with the reason.
test-slow: $(DEV)/installed
	$(DEV)/bin/python -m pip install -q -e ".[ray]"
	$(DEV)/bin/python -m pytest -q -rs -m slow

lint: $(DEV)/installed
	$(DEV)/bin/python -m pip install -q -e ".[ray]"
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

bench: $(DEV)/installed
	$(DEV)/bin/python -m bench --best --baseline bench/baseline.json

$(DEMO)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/python -m pip install -q -e .
	touch $@

$(DEV)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/python -m pip install -q -e ".[dev]"
	touch $@
