# Each target installs the Debian packages that it needs and lacks.

INSTALL_PACKAGES := scripts/install-packages
PYTHON := /usr/bin/python3 -B
BENCH := PYTHONPATH=tests $(PYTHON) -m bench
LINTERS := target/venv/bin
DENY_VERSION := 0.20.2
DENY_ROOT := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/sidelane-tools/cargo-deny-$(DENY_VERSION)
SHELL_SCRIPTS := .ci/run scripts/install-packages scripts/in-fresh-debian scripts/run-tests packaging/build-package packaging/make-shared-dir
SHELL_SCRIPTS += tests/card/run $(wildcard tests/lab/* tests/programs/*.sh)

# Without fortification each call in a test reaches the libc name that it spells.
TEST_CFLAGS := -std=gnu11 -O1 -g -Wall -Wextra -Werror -D_GNU_SOURCE -U_FORTIFY_SOURCE -pthread -Iinclude
TEST_HEADERS := $(addprefix tests/programs/,tcp_info.h raw.h rights.h)
TEST_PROGRAMS := $(addprefix target/tests/,talk lend chatter stress mock-rdma-peer differential ported ported-linked Echo.class)
TEST_PROGRAMS += target/tests/Faults.class target/tests/libfork-guard.so
TEST_PROGRAMS += $(addprefix target/tests/,libintruder.so libno-windows.so libslow.so libslow-loader.so no-io-uring plugin libplugin.so)
TEST_PROGRAMS += $(addprefix target/tests/,libcounter.so libcourier.so talk-address talk-thread async-echo stop-at-record)
TEST_PROGRAMS += $(addprefix target/tests/,libraw.so libraw-bare.so libraw-large.so libraw-harmless.so)
CARD := $(addprefix target/tests/,card-fabric libcard.so)
TEST_PROGRAMS += $(CARD) $(addprefix target/tests/,verbs-check libown-verbs.so libas-card.so libas-infiniband.so libplanted.so)
TEST_PROGRAMS += $(addprefix target/tests/,tokio-echo versions libversions.so libold-uring.so libnew-uring.so)
HAS_CONDA := $(shell command -v micromamba)
RUNTIMES := target/runtimes/python $(if $(HAS_CONDA),target/runtimes/node)
TEST_RUNTIMES := $(addprefix target/runtimes/,scikit-learn bun $(if $(HAS_CONDA),glibc-2.28 glibc-2.34))
# What is linked with these runs on each of those.
OLD_SYSROOT := $(abspath target/sysroots/2.28/x86_64-conda-linux-gnu/sysroot)
OLD_FLAGS := $(if $(HAS_CONDA),--sysroot=$(OLD_SYSROOT) -B$(OLD_SYSROOT)/usr/lib64 -L$(OLD_SYSROOT)/usr/lib64)
BENCH_PROGRAMS := $(CARD) $(addprefix target/bench/,pair patterns bare-verbs calls burst reqrep libcopy-clock.so libsmc.so smc-eid)

.PHONY: build build-churn build-old test test-quick test-churn test-delivery test-programs card lint demo demo-rdma bench bench-hosts plots clean
# Package installs take turns, and cargo already uses every core.
.NOTPARALLEL:

build:
	@$(INSTALL_PACKAGES) build
	cargo build --release

# PYTEST_ARGS selects tests: make test PYTEST_ARGS='-k shm'
test: lint build test-programs
	cargo test --workspace
	scripts/run-tests $(PYTEST_ARGS)

test-quick: test-programs
	cargo test --workspace
	PYTEST_ADDOPTS=--quick scripts/run-tests

# Each round has fresh seeds.
MINUTES := 30
test-churn: test-programs
	end=$$(($$(date +%s) + 60 * $(MINUTES))); \
	while [ $$(date +%s) -lt $$end ]; do PYTEST_ADDOPTS='-m churn' scripts/run-tests || exit; done

# Each of these builds the last commit from nothing. The fresh roots, of Debian 12 and 13, need root.
RELEASES := bookworm trixie
test-delivery: test-programs packages-delivery dist
	$(PYTHON) -m pytest -m delivery
	for release in $(RELEASES); do \
	  scripts/in-fresh-debian $$release target/fresh-$$release make demo test PYTEST_ARGS="$(PYTEST_ARGS)" || exit; \
	done

build-churn: packages-build
	cargo build --profile churn --package sidelane-shim --features churn
	install -D -m 644 target/churn/libsidelane.so target/tests/libsidelane-churn.so

# The library for old releases of glibc. It shares all but the last step with the build above.
build-old: packages-build target/runtimes/glibc-2.28
	cargo rustc --profile churn --package sidelane-shim --features churn -- \
	  -L $(OLD_SYSROOT)/usr/lib64 $(addprefix -Clink-arg=,$(OLD_FLAGS))
	install -D -m 644 target/churn/libsidelane.so target/tests/libsidelane-old.so

test-programs: build build-churn packages-lab packages-tools packages-demo packages-apps packages-test
test-programs: $(RUNTIMES) $(TEST_RUNTIMES) $(TEST_PROGRAMS) $(if $(HAS_CONDA),build-old)

card: packages-build $(CARD)

lint: packages-build packages-lint $(LINTERS)/ruff $(DENY_ROOT)/bin/cargo-deny
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings
	cargo clippy --package sidelane-shim --features churn -- -D warnings
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	CUSTOM_LIBFUZZER_PATH=/dev/null/libunused.a cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings
	$(DENY_ROOT)/bin/cargo-deny --locked check licenses bans sources
	shellcheck $(SHELL_SCRIPTS)
	php --no-php-ini --syntax-check tests/programs/client.php
	php --no-php-ini --syntax-check tests/programs/late-reader.php
	$(LINTERS)/ruff format --check bench tests
	$(LINTERS)/ruff check bench tests
	$(LINTERS)/mypy

demo: packages-build packages-demo
	@echo 'Building Sidelane. The first time, that takes a few minutes.'
	@cargo build --release --quiet
	@$(BENCH).demo

demo-rdma: build packages-demo packages-lab
	@$(BENCH) --runs 1 rdma-sockperf rdma-iperf3

# ROWS selects by name, with wildcards: make bench ROWS='shm-*' RUNS=1
RUNS := 5
bench: build packages-demo packages-lab packages-tools packages-apps packages-bench $(BENCH_PROGRAMS) target/tests/talk $(RUNTIMES)
	@set -f; $(BENCH) --runs $(RUNS) $(ROWS)

# Run it on one host, and then with PEER=ADDRESS on the other.
bench-hosts: build packages-tools packages-bench $(BENCH_PROGRAMS)
	$(PYTHON) bench/hosts.py $(PEER)

plots: build packages-plots
	$(BENCH).plots

clean:
	rm -rf target

include packaging/install.mk

packages-%:
	@$(INSTALL_PACKAGES) $*

$(LINTERS)/ruff: scripts/linters.txt
	$(PYTHON) -m venv target/venv
	$(LINTERS)/pip install --quiet --requirement $<
	@touch $@

# Its makers publish no package for Debian or PyPI. An unoptimised build is quickest, and outlives the checkout.
$(DENY_ROOT)/bin/cargo-deny:
	CARGO_PROFILE_DEV_DEBUG=false CARGO_PROFILE_DEV_OPT_LEVEL=0 \
	  cargo install --quiet --debug --locked --root $(DENY_ROOT) cargo-deny@$(DENY_VERSION)

# Debian's uvloop and grpcio are too old to use io_uring and TCP_INQ as today's do.
target/runtimes/python: scripts/runtimes.txt
target/runtimes/scikit-learn: scripts/scikit-learn.txt
target/runtimes/python target/runtimes/scikit-learn:
	rm -rf $@
	$(PYTHON) -m venv target/venv
	$(LINTERS)/pip install --quiet --only-binary :all: --target $@ --requirement $<

# So is Debian 12's Node.js. Without micromamba, the tests use Debian's.
target/runtimes/node:
	micromamba create --quiet --yes --prefix $(abspath $@) --override-channels --channel conda-forge nodejs=26

target/runtimes/glibc-%:
	micromamba create --quiet --yes --prefix $(abspath target/sysroots/$*) --override-channels --channel conda-forge sysroot_linux-64=$*
	mkdir -p $@
	cp -a target/sysroots/$*/x86_64-conda-linux-gnu/sysroot/lib64/*.so* $@

# Its makers publish it on npm.
target/runtimes/bun:
	@command -v npm >/dev/null || $(INSTALL_PACKAGES) npm
	mkdir -p $@.part
	cd $@.part && tar -xzf "$$(npm pack --silent @oven/bun-linux-x64@1.5.0)" --strip-components 2 package/bin/bun && rm *.tgz
	mv $@.part $@

target/tests target/bench:
	mkdir -p $@

target/tests/%: tests/programs/%.c | target/tests
	$(CC) $(TEST_CFLAGS) $< $(LDLIBS) -o $@

target/tests/lib%.so: tests/programs/%.c | target/tests
	$(CC) $(TEST_CFLAGS) -DAS_LIBRARY -shared -fPIC $< $(LDLIBS) -o $@

target/tests/talk: $(wildcard tests/talk/*)
target/tests/talk: LDLIBS := -luring
target/tests/differential: $(wildcard tests/differential/*.[ch] tests/differential/cases/*.c)
target/tests/lend: $(wildcard tests/talk/* tests/lend/*)
target/tests/chatter: $(wildcard tests/chatter/*)
target/tests/stress: $(wildcard tests/stress/*)
target/tests/lend: LDLIBS := -laio -luring
target/tests/mock-rdma-peer: tests/programs/mock-rdma-peer.c tests/lend/pattern.c tests/lend/lend.h
target/tests/mock-rdma-peer: LDLIBS := -lrdmacm -libverbs
$(addprefix target/tests/,talk differential lend chatter stress mock-rdma-peer): $(TEST_HEADERS) | target/tests
	$(CC) $(TEST_CFLAGS) $(filter %.c,$^) $(LDLIBS) -o $@

target/tests/libraw.so: tests/programs/raw.h
target/tests/libraw-bare.so: VARIANT := -nostartfiles -fno-asynchronous-unwind-tables
target/tests/libraw-large.so: VARIANT := -DPADDED
target/tests/libraw-harmless.so: VARIANT := -DPADDED -DHARMLESS
target/tests/libraw-%.so: tests/programs/raw.c tests/programs/raw.h | target/tests
	$(CC) $(TEST_CFLAGS) $(VARIANT) -shared -fPIC $< -o $@

target/tests/libold-uring.so: VARIANT := -DFIRST_LAYOUT
target/tests/lib%-uring.so: tests/programs/uring.c | target/tests
	$(CC) $(TEST_CFLAGS) $(VARIANT) -shared -fPIC $< -o $@

target/tests/versions target/tests/libversions.so: TEST_CFLAGS += $(OLD_FLAGS)
target/tests/versions target/tests/libversions.so: $(if $(HAS_CONDA),target/runtimes/glibc-2.28)
target/tests/versions: LDLIBS := -ldl
target/tests/libversions.so: LDLIBS := -lrt -lutil

target/tests/card-fabric: $(wildcard tests/card/*.[ch]) | target/tests
	$(CC) $(TEST_CFLAGS) $(filter %.c,$^) -o $@

# One file stands in for both libraries.
target/tests/libcard.so: $(wildcard tests/card/library/*) tests/card/fabric.h tests/card/shared.c | target/tests
	$(CC) $(TEST_CFLAGS) -O2 -flto -shared -fPIC $(filter %.c,$^) -o $@ \
	  -Wl,-soname,libibverbs.so.1,-Bsymbolic,--version-script,tests/card/library/exports.map

target/tests/verbs-check target/tests/libown-verbs.so target/bench/bare-verbs: tests/programs/verbs.h
target/tests/verbs-check target/tests/libown-verbs.so target/bench/bare-verbs: LDLIBS := -lrdmacm -libverbs

# talk under a sanitizer.
target/tests/talk-%: $(wildcard tests/talk/*) $(TEST_HEADERS) | target/tests
	$(CC) $(TEST_CFLAGS) -fsanitize=$* $(filter-out %/hardships.c %/rings.c,$(filter %.c,$^)) -o $@

target/tests/async-echo target/tests/tokio-echo: $(wildcard tests/async-echo/*) | target/tests
	cargo build --quiet --package async-echo
	install --strip target/debug/$(@F) $@

target/tests/libfork-guard.so: LDLIBS := -libverbs

target/tests/ported: include/sdp_sock.h

# The tests run it from a folder that also holds the library.
target/tests/ported-linked: tests/programs/ported.c include/sdp_sock.h target/release/libsidelane.so | target/tests
	$(CC) $(TEST_CFLAGS) $< -Ltarget/release -lsidelane -Wl,-rpath,'$$ORIGIN' -o $@

target/tests/%.class: tests/programs/%.java | target/tests
	javac -Xlint:all -Werror -d $(@D) $<

target/bench/reqrep: LDLIBS := -lzmq
target/bench/%: bench/programs/%.c | target/bench
	$(CC) $(TEST_CFLAGS) -O2 $< $(LDLIBS) -o $@

target/bench/lib%.so: bench/programs/%.c | target/bench
	$(CC) $(TEST_CFLAGS) -O2 -shared -fPIC $< -o $@
