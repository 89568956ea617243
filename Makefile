# Every target sets up what it needs. `make test` is what CI runs.
VENV ?= .venv
PYTHON := $(VENV)/bin/python
PYTEST := $(PYTHON) -m pytest -q
export PYTHONPATH := $(CURDIR):$(CURDIR)/shims

.PHONY: build demo wheel bench lint test test-cpu test-arm test-sanitized test-npu test-npu-sanitized test-triton test-slow test-clients

$(VENV)/ready: requirements-dev.txt
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet -r requirements-dev.txt
	touch $@

build: $(VENV)/ready
	$(PYTHON) csrc/cpu/build.py

demo: build
	$(PYTHON) examples/train_gpt.py

wheel: $(VENV)/ready
	$(PYTHON) -m build

bench: build
	$(PYTHON) -m benchmarks

lint: $(VENV)/ready
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $$(git ls-files '*.cpp' '*.h')

test: test-cpu test-arm test-sanitized test-npu test-npu-sanitized test-triton test-clients

test-cpu: build
	OMP_WAIT_POLICY=passive $(PYTEST) -n 2 tests/test_*.py

KERNEL_TESTS := $(patsubst %,tests/test_%.py,norm softmax rope dense cpu_products weight_grad multi_tensor optimizers mla)

include tests/arm/kernels.mk
test-arm: build
	$(MAKE) -j2 build/arm/host
	OMP_WAIT_POLICY=passive $(PYTEST) -n 2 --target neon $(KERNEL_TESTS) tests/arm

# AddressSanitizer cannot see masked loads and stores, and only the baseline has none.
SANITIZED_ISA ?= baseline
test-sanitized: build
	PYTHON=$(abspath $(PYTHON)) tests/sanitized $(SANITIZED_ISA) -q -n 2 $(KERNEL_TESTS)

# On the emulated CANN: the op tests, then those of the Ascend back end and of the emulator itself.
NPU_PYTEST = VENV=$(VENV) OMP_NUM_THREADS=1 tests/cann/run pytest -q --target npu
NPU_TESTS := $(filter-out tests/test_cpu_%,$(wildcard tests/test_*.py)) tests/ascend
test-npu: build
	$(NPU_PYTEST) -n 2 $(NPU_TESTS) tests/cann

# A sanitizer's report ends the process, so it must not go into pytest's capture. test-slow runs every test.
SANITIZED_NPU_PYTEST = VENV=$(VENV) tests/ascend/sanitized pytest -q -n 2 --capture=sys --target npu
test-npu-sanitized: build
	TEST_EXAMPLES=8 $(SANITIZED_NPU_PYTEST) $(filter $(NPU_TESTS),$(KERNEL_TESTS)) \
		$(patsubst %,tests/ascend/test_%.py,adapters failures mla npu_api) -k 'not (100_steps or each_phase or custom_path)'

# Without a GPU: the op tests in Triton's interpreter, then every kernel compiled for NVIDIA and AMD.
test-triton: $(VENV)/ready
	OMP_NUM_THREADS=1 $(PYTEST) -n 2 --target triton $(KERNEL_TESTS) tests/gpu/test_tiles.py tests/gpu/test_interpreted.py
	OMP_NUM_THREADS=1 $(PYTEST) -n 2 tests/gpu/test_compile.py tests/gpu/test_list_ops.py tests/gpu/test_wheels.py

# Each client is installed into a folder of its own, without dependencies, so none can replace torch.
CLIENT_PIP := DS_ACCELERATOR=cpu $(PYTHON) -m pip install --quiet --no-deps --no-compile --no-build-isolation
build/clients/ready: tests/clients/requirements.txt | $(VENV)/ready
	rm -rf $(@D)
	$(CLIENT_PIP) --target $(@D)/current -r $<
	$(CLIENT_PIP) --target $(@D)/megatron-0.12 megatron-core==0.12.0
	$(CLIENT_PIP) --target $(@D)/transformers-4.51 transformers==4.51.3 tokenizers==0.21.1
	touch $@

test-clients: build build/clients/ready
	$(PYTEST) tests/clients

test-slow: build
	$(PYTEST) -m slow tests/test_*.py
	$(NPU_PYTEST) -m slow tests/ascend
	$(SANITIZED_NPU_PYTEST) $(NPU_TESTS)
