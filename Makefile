PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip

.PHONY: setup demo test lint check-wheel

setup: .venv/.installed

demo: setup
	$(BIN)/sam-peft demo $(ARGS)

# The tests' tensors are too small to keep two threads busy, so each core gets a process.
test: .venv/.tests-installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv/.tests-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check-wheel: .venv/.tests-installed
	.ci/check-wheel

# MMEngine requires the OpenCV build that needs libGL. Where it cannot load, swap it.
define mend-opencv
	$(BIN)/python -c "import cv2" 2>/dev/null || { \
		$(PIP) uninstall -y opencv-python && \
		$(PIP) install --force-reinstall --no-deps opencv-python-headless; }
endef

.venv/.installed: setup.py
	$(PYTHON) -m venv .venv
	$(PIP) install -e .
	$(mend-opencv)
	touch $@

# pysodmetrics is an oracle for the tests; its own requirements would replace numpy and OpenCV.
.venv/.tests-installed: .venv/.installed
	$(PIP) install -e ".[analysis,onnx,test]"
	$(PIP) install --no-deps pysodmetrics
	$(mend-opencv)
	touch $@
