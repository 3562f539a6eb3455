# On Windows, run make from Git Bash.
ifeq ($(OS),Windows_NT)
PYTHON ?= python
SCRIPTS := Scripts
else
PYTHON ?= python3
SCRIPTS := bin
endif
VENV ?= .venv
BIN := $(VENV)/$(SCRIPTS)
INTEROP := $(VENV)-interop
CLIPS ?=
OUT ?= out
READING := $(if $(SOURCE_FPS),--source-fps $(SOURCE_FPS)) $(if $(QUAT_ORDER),--quat-order $(QUAT_ORDER))

# Two workers that each run threads must not spin for them. Stealing work keeps the workers in different
# families for most of a run, so that few kernels are compiled twice.
pytest = OMP_WAIT_POLICY=PASSIVE $(1)/$(SCRIPTS)/pytest -n 2 --dist worksteal
CONTRACT := -m "contract and not without_numba"

.PHONY: demo track lint docs bench
.PHONY: test test-slow test-all test-bounds test-avx2 test-oldest test-newest test-old-triton test-new-triton
.PHONY: test-interop test-arm
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-plot
	$(BIN)/trajops demo $(CLIPS) $(READING) --out $(OUT)

track: $(VENV)/.has-track
	$(BIN)/python examples/track_biped.py $(CLIPS) $(READING) --out $(OUT)

test: $(VENV)/.has-test
	$(call pytest,$(VENV)) -m "not slow"

test-slow: $(VENV)/.has-test
	$(call pytest,$(VENV)) -m slow

test-all: $(VENV)/.has-test
	$(call pytest,$(VENV))

test-bounds: $(VENV)/.has-test
	NUMBA_BOUNDSCHECK=1 $(call pytest,$(VENV)) $(CONTRACT)
	NUMBA_BOUNDSCHECK=1 $(call pytest,$(VENV)) tests/whole/test_wrong_input.py

test-avx2: $(VENV)/.has-test
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+bmi,+bmi2,+sse4.2,+popcnt,+f16c \
	  $(call pytest,$(VENV)) $(CONTRACT)

# The lower bounds of pyproject.toml. That NumPy needs Python 3.11 or 3.12.
test-oldest: VERSIONS = torch==2.11.0 numba==0.62.0 numpy==2.0.0 tqdm==4.66.0 chardet==7.4.3
test-oldest test-newest: test-%:
	$(PYTHON) -m venv --clear $(VENV)-$*
	$(VENV)-$*/$(SCRIPTS)/python -m pip install --quiet -e ".[test-core]" $(VERSIONS)
	$(call pytest,$(VENV)-$*) -m "not slow"

# Torch 2.11 brings Triton 3.6, which lays a kernel out over memory in its own way.
test-old-triton: $(VENV)/.has-test $(VENV)/triton-3.6.0
	PYTHONPATH=$(VENV)/triton-3.6.0 $(BIN)/pytest tests/rollout/test_gpu_layouts.py

test-new-triton: $(VENV)/.has-test $(VENV)/triton-3.9.0
	PYTHONPATH=$(VENV)/triton-3.9.0 TRITON_INTERPRET=1 $(BIN)/python -W error -m trajops check --backend triton

test-interop: $(INTEROP)/.has-peers
	$(INTEROP)/$(SCRIPTS)/pytest -n 2 --dist loadfile tests_interop

test-arm:
	.ci/arm $(VENV)-arm

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs $(OUT)/site

bench: $(VENV)/.has-bench $(INTEROP)/.has-peers
	rm -rf out/bench
	$(BIN)/python -m pip install --quiet --no-deps -c tests_interop/requirements-no-deps.txt unilab wildboar==1.2.1 aeon==1.6.0
	$(BIN)/python -m benchmarks
	$(INTEROP)/$(SCRIPTS)/python -m benchmarks interop
	$(BIN)/python -m benchmarks publish

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/triton-%: | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==$*

# One stamp for each extra of pyproject.toml.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@

# The frameworks of trajops.interop have an environment of their own, so that `make test` stays light.
$(INTEROP)/.has-peers: pyproject.toml constraints.txt $(wildcard tests_interop/requirements*.txt)
	$(PYTHON) -m venv $(INTEROP)
	$(INTEROP)/$(SCRIPTS)/python -m pip install --quiet -c constraints.txt -e . -r tests_interop/requirements.txt
	$(INTEROP)/$(SCRIPTS)/python -m pip install --quiet --no-deps -r tests_interop/requirements-no-deps.txt
	touch $@
