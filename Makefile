# Each target makes the virtual environment that it needs, under .venv/.
PYTHON ?= python3
SCHEDULES ?= 20000
RECURRENCES ?= 10000
PROGRAMS ?= 5000
GRAPHS ?= 5000
GRADIENTS ?= 2000
PAIRS ?= 2000

BASE := .venv/demo
DEV := .venv/dev
FULL := .venv/bench
ARM := .venv/arm
OLDEST := .venv/oldest

# What `make test-arm` runs on each of its two hosts, where Python is about twenty times as slow.
ARM_SHORT_TESTS := tests/hosts
ARM_TESTS := $(ARM_SHORT_TESTS) tests/test_examples.py::test_example_runs \
	$(addprefix tests/driver/test_,calls.py emulation.py export.py verify.py) \
	$(addprefix tests/driver/test_threads.py::test_,threads_build_at_once \
		any_number_of_threads_covers_any_number_of_iterations) \
	tests/backend/test_math.py tests/lower/test_spatial_pack.py tests/ops/test_matmul.py \
	tests/test_cli.py tests/tuning/test_records.py tests/visualize/test_assembly.py \
	tests/tuning/test_search.py::test_a_templates_name_stays_the_same_from_release_to_release

.PHONY: demo test test-all test-arm test-arm-short test-oldest lint golden bench clean
.PHONY: fuzz fuzz-recurrences fuzz-automatic fuzz-cliffs fuzz-graphs fuzz-gradients

demo: $(BASE)/ready
	$(BASE)/bin/python examples/spatial_pack_conv.py
	$(BASE)/bin/python examples/bitserial_conv_arm.py

lint: $(DEV)/ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

test: lint
	$(DEV)/bin/pytest -q -n auto -m "not slow"

# Rewrites the files that tests compare with: schedules, traces, listings and the API reference.
golden: $(DEV)/ready
	$(DEV)/bin/pytest -q --refresh-golden $$(grep -rl refresh-golden tests --include='test_*.py')

test-all: test test-oldest $(FULL)/ready
	$(FULL)/bin/pytest -q -n auto -m slow

# With the oldest version of each dependency that pyproject.toml allows.
test-oldest: $(OLDEST)/ready
	$(OLDEST)/bin/pytest -q -n auto -m "not slow"

test-arm: $(ARM)/ready
	$(MAKE) --jobs=2 --keep-going --output-sync test-on-linux test-on-mac

test-on-%:
	$(ARM)/$* -m pytest -q -m "not slow" $(ARM_TESTS)

test-arm-short: $(ARM)/ready
	$(MAKE) test-arm ARM_TESTS="$(ARM_SHORT_TESTS)"

fuzz: $(DEV)/ready
	$(DEV)/bin/python -m tests.fuzz --schedules $(SCHEDULES)

fuzz-recurrences: $(DEV)/ready
	$(DEV)/bin/python -m tests.fuzz --recurrences --schedules $(RECURRENCES)

fuzz-automatic: $(DEV)/ready
	$(DEV)/bin/python -m tests.fuzz.automatic --programs $(PROGRAMS) --timed

fuzz-cliffs: $(DEV)/ready
	$(DEV)/bin/python -m tests.fuzz.cliffs --pairs $(PAIRS) --timed

fuzz-gradients: $(DEV)/ready
	$(DEV)/bin/python -m tests.fuzz.gradients --programs $(GRADIENTS)

fuzz-graphs: $(DEV)/ready
	$(DEV)/bin/python -m tests.frontend.fuzz --graphs $(GRAPHS)

bench: $(FULL)/ready
	$(FULL)/bin/python -m benchmarks

clean:
	rm -rf .venv build dist *.egg-info

$(BASE)/ready: EXTRAS = arm
$(DEV)/ready: EXTRAS = dev
$(FULL)/ready: EXTRAS = dev,bench
# OpenVINO runs without the telemetry package that it would bring with it.
$(FULL)/ready: WITHOUT_DEPENDENCIES = openvino

$(ARM)/ready: $(DEV)/ready tests/hosts/make_arm_python.sh
	tests/hosts/make_arm_python.sh $(ARM) $(DEV)/bin/python
	touch $@

$(OLDEST)/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	sed -n '/^dependencies/,/^bench/p' $< | grep -o '[a-z_]*>=[0-9.]*' | sed 's/>=/==/' >$(@D)/pins
	$(@D)/bin/pip install --quiet --constraint $(@D)/pins --editable ".[dev]"
	touch $@

.venv/%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[$(EXTRAS)]"
	$(if $(WITHOUT_DEPENDENCIES),$(@D)/bin/pip install --quiet --no-deps $(WITHOUT_DEPENDENCIES))
	touch $@
