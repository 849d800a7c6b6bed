# Each target makes the virtual environment that it needs, under .venv/.
PYTHON ?= python3
SCHEDULES ?= 20000

BASE := .venv/demo
DEV := .venv/dev
FULL := .venv/bench

.PHONY: demo test test-all lint fuzz bench clean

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

test-all: test $(FULL)/ready
	$(FULL)/bin/pytest -q -n auto -m slow

fuzz: $(DEV)/ready
	$(DEV)/bin/python -m tests.fuzz --schedules $(SCHEDULES)

bench: $(FULL)/ready
	$(FULL)/bin/python -m benchmarks

clean:
	rm -rf .venv build dist *.egg-info

$(BASE)/ready: EXTRAS = arm
$(DEV)/ready: EXTRAS = dev
$(FULL)/ready: EXTRAS = dev,bench
# OpenVINO runs without the telemetry package that it would bring with it.
$(FULL)/ready: WITHOUT_DEPENDENCIES = openvino

.venv/%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[$(EXTRAS)]"
	$(if $(WITHOUT_DEPENDENCIES),$(@D)/bin/pip install --quiet --no-deps $(WITHOUT_DEPENDENCIES))
	touch $@
