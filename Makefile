PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
# Modules are compiled as they are first imported, which is far quicker than all at install.
unexport PYTHONDONTWRITEBYTECODE

# JAX and Paddle change the process that imports them, a leak test scans the whole heap, and a
# batch search is judged by the resident size.
APART := $(patsubst %/,%,$(sort $(dir $(wildcard tests/apart/*/test_*.py))))
LONGEST := tests tests/apart/jax_budgets tests/apart/leaks
SUITES := $(LONGEST) $(filter-out $(LONGEST),$(APART))

.PHONY: demo test browser lint sweep programs bench $(SUITES)

demo: .venv/demo.stamp
	$(BIN)/elbowroom demo

# Idle OpenMP threads would spin on the other suite's core.
test: export OMP_WAIT_POLICY = PASSIVE
test: .venv/dev.stamp browser
	$(MAKE) -j2 $(if $(filter output-sync,$(.FEATURES)),--output-sync) $(SUITES)

$(SUITES): .venv/dev.stamp
	$(BIN)/python -m pytest $@

# `tests` opens the report's page in Chromium. Were this its prerequisite, make would start that
# suite, the longest, last.
browser: .venv/dev.stamp
	command -v chromium-headless-shell || command -v chromium || command -v google-chrome || \
		{ [ "$$(id -u)" = 0 ] && apt-get update -qq && \
		apt-get install -qq --no-install-recommends chromium-headless-shell >/dev/null; } || \
		$(BIN)/playwright install chromium-headless-shell

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

sweep: .venv/dev.stamp
	SWEEP=full $(BIN)/python -m pytest tests/test_sweep.py
	for suite in $(LONGEST); do SWEEP=full $(BIN)/python -m pytest $$suite -m long || exit; done

programs: .venv/dev.stamp
	for seed in 1 2 3 4 5 6 7 8 9 10; do \
		SEED=$$seed PROGRAMS=2000 $(BIN)/python -m pytest -qsm '' tests/test_programs.py || exit; \
	done
	PROGRAMS=200 $(BIN)/python -m pytest -q tests/apart/jax_budgets/test_random_programs.py

bench: .venv/dev.stamp
	$(BIN)/python benchmarks/frontier.py --device $(DEVICE) $(WORKLOADS)
	$(BIN)/python benchmarks/plot.py --device $(DEVICE)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.stamp: requirements-%.txt requirements-demo.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -r $< -e .
	touch $@
