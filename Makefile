PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: report test test-all lint setup browser

report: $(INSTALLED)  ## The catalogue on jax, tensorflow and torch; writes reports/index.html
	$(BIN)/parity run $(ARGS)

test: $(INSTALLED) browser  ## The unit tests and the catalogue, but for those marked slow
	$(BIN)/pytest -n auto --dist worksteal -m "not slow" $(ARGS)

test-all: $(INSTALLED) browser
	$(BIN)/pytest -n auto $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[all,hub,transformers,engines,dev]'
	@# pip would compile on one core. A few packages ship files that are for a newer Python.
	@$(BIN)/python -m compileall -qq -j 0 -x '/tests/|/transformers/models/(?!auto)' \
	  .venv/lib parity tensor_parallel_keras || true
	@touch $@

# The report page's tests need Chromium. Without it they are skipped, except in CI.
browser:
	@command -v chromium >/dev/null || [ "$$(id -u)" != 0 ] || ! command -v apt-get >/dev/null || \
	  { apt-get update -qq && apt-get install -qq -y --no-install-recommends chromium >/dev/null; } || \
	  echo "Chromium could not be installed."
