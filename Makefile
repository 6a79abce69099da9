PYTHON ?= python3
export DEVICE ?= cpu
BIN := .venv/bin
# Modules are compiled as they are first imported, which is far quicker than all at install.
unexport PYTHONDONTWRITEBYTECODE

# JAX and Paddle change the process that imports them, a leak test scans the whole heap, and a
# batch search, which does too, is judged by the resident size.
APART := $(patsubst %/,%,$(sort $(dir $(wildcard tests/apart/*/test_*.py))))
# Triton comes only with the CUDA builds of torch, which `newest` and `versions` install.
TRITON := tests/apart/with_triton
LONGEST := tests tests/apart/jax_budgets tests/apart/leaks
SUITES := $(LONGEST) $(filter-out $(LONGEST) $(TRITON),$(APART))
JAX_SUITES := $(filter %/jax_budgets %/with_jax %/compiles,$(SUITES))
TORCH_SUITES := $(filter-out %/jax_budgets %/with_jax %/with_paddle,$(SUITES))
CORE := $(patsubst %,tests/test_%.py,budget exactness programs)

# The pinned torch may have been installed as a CPU build, so a card gets a folder of its own.
TEST_ENV := $(if $(filter cuda%,$(DEVICE)),.venv-cuda,.venv)

# Each supported torch, and the Python that `make versions` runs it on.
PAIRS := 2.11:3.12 2.12:3.11 2.13:3.13 2.14:3.11 2.15:3.12 2.16:3.13
SUPPORTED := $(foreach pair,$(PAIRS),$(firstword $(subst :, ,$(pair))))
VERSIONS := $(if $(TORCH),$(TORCH:%=torch-%),$(SUPPORTED:%=torch-%) jax)

NATIVE := src/elbowroom/native
CPP := $(wildcard $(NATIVE)/*/*.h $(NATIVE)/*/*.cpp tests/*.cpp tests/pool/*)
SANITIZE_memory := address,undefined
SANITIZE_threads := thread

.PHONY: demo test engine browser lint docs sweep sanitize programs versions newest wheel bench $(SUITES)

demo: .venv/demo.stamp
	$(BIN)/elbowroom demo

# Idle OpenMP threads would spin on the other suite's core.
test: export OMP_WAIT_POLICY = PASSIVE
test: engine browser
	$(MAKE) -j2 $(if $(filter output-sync,$(.FEATURES)),--output-sync) $(SUITES)

# `tests` is the longest, so the others give way to it.
$(SUITES): $(TEST_ENV)/dev.stamp
	$(if $(filter tests,$@),,nice) $(TEST_ENV)/bin/python -m pytest $@

engine: $(TEST_ENV)/dev.stamp
ifneq ($(TEST_ENV),.venv)
	$(TEST_ENV)/bin/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("no CUDA card")'
endif
	$(TEST_ENV)/bin/elbowroom build

# `tests` opens the report's page in Chromium. Were this its prerequisite, make would start that
# suite, the longest, last.
browser: $(TEST_ENV)/dev.stamp
	command -v chromium-headless-shell || command -v chromium || command -v google-chrome || \
		{ [ "$$(id -u)" = 0 ] && apt-get update -qq && \
		apt-get install -qq --no-install-recommends chromium-headless-shell >/dev/null; } || \
		$(TEST_ENV)/bin/playwright install chromium-headless-shell

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(CPP) </dev/null
	$(BIN)/python tools/lint_native.py

docs: .venv/dev.stamp
	$(BIN)/mkdocs build --quiet

sweep: .venv/dev.stamp sanitize
	SWEEP=full $(BIN)/python -m pytest tests/test_sweep.py
	for suite in $(LONGEST); do SWEEP=full $(BIN)/python -m pytest $$suite -m long || exit; done

sanitize: build/pool-checks-memory build/pool-checks-threads
	for checks in $^; do $$checks || exit; done

build/pool-checks-%: $(wildcard tests/pool/* $(NATIVE)/pool/*) Makefile
	mkdir -p build
	$(CXX) -std=c++20 -O1 -g -Wall -Wextra -Werror -pthread -D_GLIBCXX_ASSERTIONS \
		-fsanitize=$(SANITIZE_$*) -fno-sanitize-recover=all -fno-omit-frame-pointer \
		-iquote $(NATIVE) $(filter %.cpp,$^) -o $@

programs: .venv/dev.stamp
	for seed in 1 2 3 4 5 6 7 8 9 10; do \
		SEED=$$seed PROGRAMS=2000 $(BIN)/python -m pytest -qsm '' tests/test_programs.py || exit; \
	done
	PROGRAMS=200 $(BIN)/python -m pytest -q tests/apart/jax_budgets/test_random_programs.py

versions:
	$(MAKE) --keep-going $(VERSIONS:%=version-%)

version-torch-%: $(BIN)/uv
	tools/make_venv.sh .venv-torch-$* '$(patsubst $*:%,%,$(filter $*:%,$(PAIRS)))' all 'torch==$*.*'
	.venv-torch-$*/bin/elbowroom build
	$(call run_suites,.venv-torch-$*,$(TORCH_SUITES))
	.venv-torch-$*/bin/python -m pytest -m '' $(TRITON)

version-jax: version-jax-newest version-jax-flax version-jax-0.11

# Flax 0.12.12 imports jax._src.tree_util._registry, which JAX 0.12.2 lacks, so its tests run on
# the JAX before. Drop that target and the --ignore once `from flax import nnx` works in .venv-jax.
FLAX_TESTS := tests/apart/jax_budgets/test_flax.py

version-jax-flax: $(BIN)/uv
	tools/make_venv.sh .venv-jax-flax 3.13 pytest 'jax<0.12.2' 'jaxlib<0.12.2' flax optax
	$(call run_suites,.venv-jax-flax,$(FLAX_TESTS))

version-jax-newest: export PYTEST_ADDOPTS += --ignore=$(FLAX_TESTS)
version-jax-newest: $(BIN)/uv
	tools/make_venv.sh .venv-jax 3.13 all jax jaxlib equinox flax optax
	$(call run_suites,.venv-jax,$(JAX_SUITES))

version-jax-%: $(BIN)/uv
	tools/make_venv.sh .venv-jax-$* 3.13 all 'jax==$*.*' 'jaxlib==$*.*' equinox flax optax
	$(call run_suites,.venv-jax-$*,$(JAX_SUITES))

run_suites = code=0; for one in $(2); do $(1)/bin/python -m pytest $$one || code=1; done; exit $$code

newest: export OMP_WAIT_POLICY = PASSIVE
newest: $(BIN)/uv
	tools/make_venv.sh .venv-newest 3.13 'expecttest hypothesis numpy pytest' torch
	.venv-newest/bin/elbowroom build
	.venv-newest/bin/python -m pytest $(CORE)
	.venv-newest/bin/python -m pytest $(TRITON)

wheel: .venv/dev.stamp
	HATCH_BUILD_HOOK_ENABLE_CUSTOM=1 $(BIN)/python -m hatchling build -t wheel -d dist

# What was measured is drawn even if a workload failed.
bench: WHERE = --device $(DEVICE) $(if $(TINY),--tiny)
bench: engine
	$(TEST_ENV)/bin/python benchmarks/frontier.py $(WHERE) $(WORKLOADS); code=$$?; \
		$(TEST_ENV)/bin/python benchmarks/plot.py $(WHERE) && exit $$code

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c requirements-dev.txt uv

# With ===, a local build such as 2.13.0+cpu does not match.
.venv-cuda/dev.stamp: requirements-dev.txt requirements-demo.txt pyproject.toml | $(BIN)/uv
	tools/make_venv.sh .venv-cuda '' all $$(sed -n 's/^torch==/torch===/p' requirements-demo.txt)
	touch $@

# pip, since its settings may name a CPU build of torch. uv is far quicker for the rest.
.venv/demo.stamp: requirements-demo.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -r $< -e .
	touch $@

.venv/dev.stamp: requirements-dev.txt .venv/demo.stamp | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python -r $<
	touch $@
