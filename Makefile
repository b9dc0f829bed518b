# demo, test and lint set up an environment of their own in .venv.
# test-gpu and bench use $(PYTHON) as it is, and need no network.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
SITE := $(CURDIR)/build/given/site

own := PATH="$(VENV)/bin:$$PATH" PYTHONPATH=
given := PYTHONPATH="$(SITE)$${PYTHONPATH:+:$$PYTHONPATH}"
build := -m pip install --quiet --no-build-isolation .
checked := -Ccmake.define.SHARDSTEP_TESTS=ON -Ccmake.define.SHARDSTEP_WERROR=ON \
           -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON
cpp_files = $(shell find cpp cuda python tests examples -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-gpu test-install sanitize sanitize-gpu bench lint format clean checked-build googletest

demo: $(VENV)/group-demo
	@echo "Building shardstep. The first time takes a few minutes."
	$(own) python $(build) -Cbuild-dir=build/own -Ccmake.define.SHARDSTEP_TESTS=OFF
	$(own) python examples/train.py $(ARGS)

test: checked-build
	$(own) ctest --test-dir build/own --output-on-failure --no-tests=error
	$(own) python -m pytest $(ARGS)

test-gpu:
	$(PYTHON) $(build) --no-index --no-deps --upgrade --target "$(SITE)" -Cbuild-dir=build/given/cmake $(checked)
	SHARDSTEP_REQUIRE_GPU=1 ctest --test-dir build/given/cmake --output-on-failure --no-tests=error -j8
	SHARDSTEP_REQUIRE_GPU=1 $(given) $(PYTHON) -m pytest $(ARGS)

test-install: $(VENV)/group-test
	$(own) python -m pytest tests/install $(ARGS)

sanitize: checked-build
	$(own) tools/sanitize.sh address,undefined
	$(own) tools/sanitize.sh thread

# After test-gpu.
sanitize-gpu:
	tools/sanitize_gpu.sh build/given/cmake/tests/cpp/shardstep_tests

bench:
	$(PYTHON) $(build) --no-index --no-deps --upgrade --target "$(SITE)" -Cbuild-dir=build/given/cmake
	$(given) $(PYTHON) benchmarks/run.py $(ARGS)

lint: checked-build $(VENV)/group-lint
	$(own) ruff check
	$(own) ruff format --check
	$(own) mypy
	$(own) python tools/layers.py
	$(own) python -m mypy.stubtest --concise --allowlist tools/stubtest.txt shardstep._core
	@echo clang-format; $(own) clang-format --dry-run --Werror $(cpp_files)
	$(own) tools/tidy.sh build/own

format: $(VENV)/group-lint
	$(own) ruff check --select I --fix
	$(own) ruff format
	@$(own) clang-format -i $(cpp_files)

clean:
	rm -rf build .venv

checked-build: $(VENV)/group-test googletest
	@echo "Building shardstep. The first time takes a few minutes."
	$(own) python $(build) -Cbuild-dir=build/own $(checked)

# If this fails, CMake fetches it.
googletest:
	@test -e /usr/include/gtest/gtest.h || { apt-get update -qq && apt-get install -qq -y libgtest-dev; } >/dev/null 2>&1 || true

$(VENV)/group-%: $(VENV)/ready
	$(own) python -m pip install --quiet --group $*
	@touch $@

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(own) python -m pip install --quiet 'pip>=25.1'
	$(own) python -m pip install --quiet --group build
	$(own) python tools/build_backend.py > $(VENV)/headers.txt
	test ! -s $(VENV)/headers.txt || $(own) python -m pip install --quiet --no-deps -r $(VENV)/headers.txt
	@touch $@
