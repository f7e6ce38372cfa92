# Each target installs the Debian packages that it needs and lacks.

INSTALL_PACKAGES := scripts/install-packages
PYTHON := /usr/bin/python3 -B
BENCH := PYTHONPATH=tests $(PYTHON) -m bench
LINTERS := target/venv/bin
SHELL_SCRIPTS := .ci/run scripts/install-packages $(wildcard tests/lab/* tests/programs/*.sh)

# Without fortification each call in a test reaches the libc name that it spells.
TEST_CFLAGS := -std=gnu11 -O1 -g -Wall -Wextra -Werror -D_GNU_SOURCE -U_FORTIFY_SOURCE -pthread
TEST_PROGRAMS := $(addprefix target/tests/,talk differential libintruder.so Echo.class)

.PHONY: build test test-programs lint demo demo-rdma bench clean
# Package installs take turns, and cargo already uses every core.
.NOTPARALLEL:

build:
	@$(INSTALL_PACKAGES) build
	cargo build --release

test: lint build test-programs
	cargo test --workspace
	$(PYTHON) -m pytest

test-programs: packages-build packages-lab packages-bench packages-demo packages-test $(TEST_PROGRAMS)

lint: packages-build packages-lint $(LINTERS)/ruff
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings
	shellcheck $(SHELL_SCRIPTS)
	$(LINTERS)/ruff format --check bench tests
	$(LINTERS)/ruff check bench tests
	$(LINTERS)/mypy

demo: build packages-demo
	@$(BENCH) --runs 1 shm-sockperf shm-iperf3

demo-rdma: build packages-demo packages-lab
	@$(BENCH) --runs 1 rdma-sockperf rdma-iperf3

# ROWS selects by name, with wildcards: make bench ROWS='shm-*'
bench: build packages-demo packages-lab packages-bench
	@set -f; $(BENCH) $(ROWS)

clean:
	rm -rf target

packages-%:
	@$(INSTALL_PACKAGES) $*

$(LINTERS)/ruff: scripts/linters.txt
	$(PYTHON) -m venv target/venv
	$(LINTERS)/pip install --quiet --requirement $<
	@touch $@

target/tests:
	mkdir -p $@

target/tests/%: tests/programs/%.c | target/tests
	$(CC) $(TEST_CFLAGS) $< -o $@

target/tests/lib%.so: tests/programs/%.c | target/tests
	$(CC) $(TEST_CFLAGS) -shared -fPIC $< -o $@

target/tests/differential: $(wildcard tests/differential/*.[ch] tests/differential/cases/*.c) | target/tests
	$(CC) $(TEST_CFLAGS) $(filter %.c,$^) -o $@

target/tests/%.class: tests/programs/%.java | target/tests
	javac -Xlint:all -Werror -d $(@D) $<
