# Every target but gpu-check and gpu-tune sets up .venv for itself, with the torch release that CI tests.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
READY := .venv/.ready
TEST_TOOLS := .venv/.test-tools
MORE_TOOLS := .venv/.test-more-tools
LINT_TOOLS := .venv/.lint-tools
CXX_SOURCES := $(shell find csrc tests/native -name '*.h' -o -name '*.cpp' -o -name '*.cu')
# Two test processes on two cores: a thread that spins while it waits would take the other's core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest

# The second tier: other libraries, several ranks, compilers, the benchmark, and long runs on the simulator.
SECOND_TIER := tests/integrations tests/algorithms tests/distributed tests/test_compile.py tests/ptxsim \
	tests/triton_backend/test_triton_compile.py tests/triton_backend/test_triton_counts.py \
	tests/conformance/test_state_machine.py tests/conformance/test_properties.py \
	tests/gpu tests/test_gpu_check.py $(wildcard tests/test_cli_bench*.py)

.PHONY: demo test test-more test-slow test-pretend lint format bench sanitize gpu-check gpu-tune clean

demo: $(READY)
	$(BIN)/python examples/train_lm.py $(ARGS)

test: $(TEST_TOOLS)
	$(PYTEST) -n 2 --dist loadfile $(addprefix --ignore=,$(SECOND_TIER)) $(ARGS)

test-more: $(MORE_TOOLS)
	$(PYTEST) -n 2 --dist loadfile $(SECOND_TIER) $(ARGS)

test-slow: $(TEST_TOOLS)
	$(PYTEST) -m slow $(ARGS)

test-pretend: $(TEST_TOOLS)
	CUDA_VISIBLE_DEVICES= $(PYTEST) -p pretend_cuda -n 2 --dist loadfile -m "gpu and not slow" \
		tests/conformance tests/gpu $(ARGS)

# mypy reads the types of the optional dependencies, which come with the test tools.
lint: $(LINT_TOOLS) $(TEST_TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(LINT_TOOLS)
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

bench: $(READY)
	$(BIN)/agron-kernels bench $(ARGS)

# Python itself is not instrumented, so the runtime is preloaded, with libstdc++ for its hook on throw.
# Leaks are left to the flat-memory test: the interpreter never frees much of what it allocates.
sanitize: $(TEST_TOOLS)
	AGRON_SANITIZE=1 AGRON_BUILD_CUDA=0 $(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitize .
	nm --dynamic build/sanitize/agron_kernels/_C.*.so | grep -q __asan_init
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=$(CURDIR)/build/sanitize $(PYTEST) --capture=sys \
		-k "not triton and not reference and not cuda" tests/conformance tests/test_extension.py $(ARGS)

# Uses the Python and torch that are there, and no network. The first line names any tool that is missing.
gpu-check:
	@$(PYTHON) benchmarks/gpu_check.py --tools
	$(PYTHON) setup.py build_ext --inplace
	PYTHONPATH=$(CURDIR) $(PYTHON) benchmarks/gpu_check.py $(ARGS)

gpu-tune:
	@$(PYTHON) benchmarks/gpu_check.py --tools
	$(PYTHON) setup.py build_ext --inplace
	PYTHONPATH=$(CURDIR) $(PYTHON) benchmarks/gpu_tune.py $(ARGS)

clean:
	rm -rf .venv build dist *.egg-info agron_kernels/*.so agron_kernels/_build_notes.json

# The package and what it needs to run, which is all that the demo needs.
$(READY): pyproject.toml setup.py CMakeLists.txt csrc/cuda/architectures.cmake $(filter csrc/%,$(CXX_SOURCES))
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install "$(TORCH)" --editable .
	touch $@

# The package is installed by now, so pip adds the extra's tools without building it again.
# timm comes without its torchvision, which does not load beside the CPU build of torch.
$(TEST_TOOLS) $(MORE_TOOLS) $(LINT_TOOLS): .venv/.%-tools: pyproject.toml | $(READY)
	$(BIN)/pip install "$(TORCH)" "agron-kernels[$*]"
	$(if $(filter test-more,$*),$(BIN)/pip install --no-deps timm)
	touch $@
