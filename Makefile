# Needs Python 3.11 to 3.13 and a package index. Everything is installed into .venv.
#   make demo ARGS=--keep-running
#   make test ARGS="-k console"
SUPPORTED = import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c '$(SUPPORTED)' 2>/dev/null && echo $$python && break; done)
VENV ?= .venv
JOBS ?= 2
BIN = $(abspath $(VENV))/bin
PYTEST = PATH="$(BIN):$$PATH" OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 pytest -n $(JOBS) --dist loadfile -ra

.PHONY: demo test test-kafka test-slow lint constraints clean

demo: $(VENV)/.demo
	@"$(BIN)/warmstart" demo $(ARGS)

test: $(VENV)/.test
	$(PYTEST) -m "not slow" $(ARGS)

# The tests that use a broker, for a real one: set KAFKA=HOST:PORT.
test-kafka: $(VENV)/.test
	$(PYTEST) -m "uses_kafka and not slow" $(ARGS)

test-slow: $(VENV)/.test
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.test
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"

# Add ARGS=--upgrade to move to newer versions.
constraints: $(VENV)/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet uv
	"$(BIN)/uv" pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file constraints.txt $(ARGS)

clean:
	rm -rf .venv .kafka .node .hypothesis .mypy_cache .pytest_cache .ruff_cache build dist

$(VENV)/pyvenv.cfg:
	@"$(PYTHON)" -c '$(SUPPORTED)' 2>/dev/null || \
		{ echo "Warmstart needs Python 3.11 to 3.13. Install one, or name it: make PYTHON=/path/to/python" >&2; exit 2; }
	"$(PYTHON)" -m venv $(VENV) || { rm -f $@; exit 2; }

$(VENV)/.demo $(VENV)/.test: $(VENV)/.%: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	@echo "Installing into $(VENV); the first time takes a few minutes."
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable ".[$*]"
	@touch $@
