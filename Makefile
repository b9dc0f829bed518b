# demo, test, test-full and lint set up an environment of their own in .venv.
# test-outside adds build/outside and build/swift, since verl and ms-swift need other versions of transformers.
# test-gpu and bench use $(PYTHON) as it is, and need no network.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
OUTSIDE := $(CURDIR)/build/outside
SWIFT := $(CURDIR)/build/swift
SITE := $(CURDIR)/build/given/site

# Build only what this machine can run.
SHARDSTEP_CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo AUTO || echo OFF)
SHARDSTEP_CUDA_ARCHITECTURES ?= native
# Each process that runs tests has ranks of its own, and all of them share the card. Ten fill 80 GB.
card_mib := $(or $(shell nvidia-smi -i 0 --query-gpu=memory.total --format=csv,noheader,nounits 2>/dev/null | grep -x '[0-9]*'),1000000)
WORKERS ?= $(shell printf '%s\n' $$(nproc) 10 $$(($(card_mib) / 13000 + 1)) | sort -n | head -1)

# Python compiles what it imports once, which is quicker than pip compiling everything.
own := PATH="$(VENV)/bin:$$PATH" PYTHONPATH= PYTHONDONTWRITEBYTECODE=
given := PYTHONPATH="$(SITE)$${PYTHONPATH:+:$$PYTHONPATH}" PYTHONDONTWRITEBYTECODE= \
         PYTHONPYCACHEPREFIX="$(CURDIR)/build/given/bytecode"
within = PATH="$(1)/bin:$$PATH" PYTHONPATH= PYTHONDONTWRITEBYTECODE= DS_BUILD_OPS=0
install := -m pip install --quiet --no-compile
build := $(install) --no-build-isolation . -Ccmake.define.SHARDSTEP_CUDA=$(SHARDSTEP_CUDA) \
         "-Ccmake.define.SHARDSTEP_CUDA_ARCHITECTURES=$(SHARDSTEP_CUDA_ARCHITECTURES)"
build_given := $(PYTHON) $(build) --no-index --no-deps --upgrade --target "$(SITE)" -Cbuild-dir=build/given/cmake
checked := -Ccmake.define.SHARDSTEP_TESTS=ON -Ccmake.define.SHARDSTEP_WERROR=ON \
           -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON
headers := $(if $(filter OFF,$(SHARDSTEP_CUDA)),,$(VENV)/headers)
cpp_files = $(shell find cpp cuda python tests examples -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')

# $(call parallel,Python,pytest's marks)
parallel = OMP_NUM_THREADS=1 SHARDSTEP_NUM_THREADS=2 $(1) -m pytest -n $(WORKERS) --dist loadgroup -m "$(2)" $(ARGS)

# $(call suite,environment,build folder,Python,pytest's marks,those of the tests that run alone)
define suite
	$(1) ctest --test-dir $(2) --output-on-failure --no-tests=error -j$(WORKERS)
	$(if $(ARGS),,$(1) $(3) -m pytest -q -m "$(5)" tests/python/optimizer)
	$(1) $(call parallel,$(3),$(4))
endef

.PHONY: demo test test-full test-gpu test-gpu-slow test-install test-outside sanitize sanitize-gpu bench lint format clean checked-build googletest

demo: $(VENV)/group-demo $(headers)
	@echo "Building shardstep. The first time takes a minute or two."
	$(own) python $(build) -Cbuild-dir=build/own -Ccmake.define.SHARDSTEP_TESTS=OFF
	$(own) python examples/train.py $(or $(ARGS),--steps 200)

test: checked-build
	$(call suite,$(own),build/own,python,not alone and not slow,alone)

test-full: sanitize test-outside checked-build
	$(call suite,$(own),build/own,python,not alone,alone)

test-gpu:
	$(build_given) $(checked)
	$(call suite,SHARDSTEP_REQUIRE_GPU=1 $(given),build/given/cmake,$(PYTHON),gpu and not alone and not slow,gpu and alone)

# After test-gpu.
test-gpu-slow:
	SHARDSTEP_REQUIRE_GPU=1 $(given) $(call parallel,$(PYTHON),gpu and slow)

test-install: $(VENV)/group-test
	$(own) python -m pytest tests/install $(ARGS)

# The extension does not link torch, so .venv's build serves here too.
test-outside: checked-build $(OUTSIDE)/ready $(SWIFT)/ready
	for each in "$(OUTSIDE)" "$(SWIFT)"; do \
	  ln -sf "$(VENV)"/lib/python*/site-packages/shardstep "$$each"/lib/python*/site-packages/; done
	$(call within,$(OUTSIDE)) python -m pytest tests/outside --ignore tests/outside/test_swift.py
	$(call within,$(SWIFT)) python -m pytest tests/outside/test_swift.py

sanitize: checked-build
	$(own) tools/sanitize.sh address,undefined
	$(own) tools/sanitize.sh thread

# After test-gpu.
sanitize-gpu:
	tools/sanitize_gpu.sh build/given/cmake/tests/cpp/shardstep_tests

bench:
	$(build_given)
	$(given) $(PYTHON) benchmarks/run.py $(ARGS)

lint: checked-build $(VENV)/group-lint
	$(own) ruff check
	$(own) ruff format --check
	$(own) python tools/layers.py
	@echo clang-format; $(own) clang-format --dry-run --Werror $(cpp_files)
	$(own) mypy
	$(own) python -m mypy.stubtest --concise --allowlist tools/stubtest.txt shardstep._core
	$(own) tools/tidy.sh build/own

format: $(VENV)/group-lint
	$(own) ruff check --select I --fix
	$(own) ruff format
	@$(own) clang-format -i $(cpp_files)

clean:
	rm -rf build .venv

checked-build: $(VENV)/group-test $(headers) googletest
	@echo "Building shardstep. The first time takes a minute or two."
	$(own) python $(build) -Cbuild-dir=build/own $(checked)

# If this fails, CMake fetches it.
googletest:
	@test -e /usr/include/gtest/gtest.h || { apt-get update -qq && apt-get install -qq -y libgtest-dev; } >/dev/null 2>&1 || true

$(VENV)/group-%: $(VENV)/ready
	$(own) python $(install) --group $*
	@touch $@

# NVIDIA's wheels with the headers that this machine's toolkit lacks.
$(VENV)/headers: $(VENV)/ready
	$(own) python tools/build_backend.py > $@.txt
	test ! -s $@.txt || $(own) python $(install) --no-deps -r $@.txt
	@touch $@

$(OUTSIDE)/ready $(SWIFT)/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(call within,$(@D)) python $(install) 'pip>=25.1'
	$(call within,$(@D)) python $(install) --group $(notdir $(@D))
	$(if $(filter $(OUTSIDE),$(@D)),$(call within,$(@D)) python $(install) --group torchtitan --no-deps)
	@touch $@

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(own) python $(install) 'pip>=25.1'
	$(own) python $(install) --group build
	@touch $@
