# Each target does its own set-up, in .venv. Choose the Python with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# Most of the test extra is never imported, so Python compiles what is, once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test long-test torch-sweep lint wgsl-check gpu-check platform-check

demo: $(VENV)/core.stamp
	$(BIN)/rooftile demo

test: lint
	tools/vulkan-driver.sh
	$(BIN)/pytest -n 2 --dist worksteal -rfEs --long no

# What `test` leaves out for its time: mostly further cases on WebGPU and CUDA, and random gradients.
long-test: $(VENV)/test.stamp
	tools/vulkan-driver.sh
	$(BIN)/pytest -n 2 --dist worksteal -rfEs --long only
	$(BIN)/python -m tests.differential.gradients 0 2000

# The back end of torch.compile beside eager torch. It takes about an hour.
torch-sweep: $(VENV)/test.stamp
	$(BIN)/python -m tests.torch.compiler.opinfos
	$(BIN)/python -m tests.torch.compiler.opinfos --types float32 --grad
	$(BIN)/python -m tests.torch.compiler.opinfos --types float32 --samples 10 --dynamic
	$(BIN)/python -m tests.torch.compiler.programs 0 500

lint: $(VENV)/test.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# A second WGSL compiler and a second driver, which show what wgpu and lavapipe let pass.
wgsl-check: $(VENV)/test.stamp
	tools/wgsl-check.sh $(BIN)/python

# A machine with a GPU may have no network, so this installs nothing. OUT names the folder.
gpu-check:
	PYTHONPATH=src $(firstword $(wildcard $(BIN)/python) $(PYTHON)) tools/gpu_check.py \
		$(if $(OUT),--output "$(OUT)")

# Other processors, systems and versions. PARTS chooses among them, as in PARTS="neon 3.14t".
platform-check:
	$(PYTHON) tools/platform_check.py $(PARTS) $(if $(MINUTES),--minutes $(MINUTES))

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/test.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[test]'
	touch $@ $(VENV)/core.stamp
