PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INTEROP := $(VENV)-interop
CLIPS ?=
OUT ?= out

.PHONY: demo track test test-old-triton test-interop test-arm lint docs bench
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-plot
	$(BIN)/trajops demo $(CLIPS) --out $(OUT)

track: $(VENV)/.has-track
	$(BIN)/python examples/track_biped.py $(CLIPS) --out $(OUT)

test: $(VENV)/.has-test
	$(BIN)/pytest -n 2 --dist loadfile
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -n 2 tests/whole/test_wrong_input.py

# Torch 2.11 brings Triton 3.6, which lays a kernel out over memory in its own way.
test-old-triton: $(VENV)/.has-test $(VENV)/triton-3.6.0
	PYTHONPATH=$(VENV)/triton-3.6.0 $(BIN)/pytest tests/rollout/test_gpu_layouts.py

test-interop: $(INTEROP)/.has-peers
	$(INTEROP)/bin/pytest -n 2 --dist loadfile tests_interop

test-arm:
	.ci/arm $(VENV)-arm

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs $(OUT)/site

bench: $(VENV)/.has-bench $(INTEROP)/.has-peers
	$(BIN)/python -m pip install --quiet --no-deps -c tests_interop/requirements-no-deps.txt unilab wildboar==1.2.1 aeon==1.6.0
	$(BIN)/python -m benchmarks
	$(INTEROP)/bin/python -m benchmarks interop

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/triton-%: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==$*

# One stamp for each extra of pyproject.toml.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@

# The frameworks of trajops.interop have an environment of their own, so that `make test` stays light.
$(INTEROP)/.has-peers: pyproject.toml constraints.txt $(wildcard tests_interop/requirements*.txt)
	$(PYTHON) -m venv $(INTEROP)
	$(INTEROP)/bin/python -m pip install --quiet -c constraints.txt -e . -r tests_interop/requirements.txt
	$(INTEROP)/bin/python -m pip install --quiet --no-deps -r tests_interop/requirements-no-deps.txt
	touch $@
