# make install, make uninstall, make deb and make dist. docs/install.md describes them.

PREFIX ?= /usr/local
DESTDIR ?=
ROOT = $(DESTDIR)$(PREFIX)
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
BUILT := target/release
PRODUCTS := target/release/sidelane target/release/libsidelane.so
OLDEST_GLIBC := 2.28
DIST_TARGET = $(shell uname -m)-unknown-linux-gnu
DIST_TOOLS := target/dist-tools/bin
# The bindings to rdma-core are made from this system's headers, which zig hides.
HOST_HEADERS = -I/usr/include/$(shell $(CC) -print-multiarch) -I$(shell $(CC) -print-file-name=include)
FILL_IN = sed -e 's|@PREFIX@|$(PREFIX)|' -e 's|@VERSION@|$(VERSION)|'

.PHONY: install uninstall deb dist

# Only what is missing is built, so that `sudo make install` does not run cargo as root after `make`.
$(PRODUCTS):
	$(MAKE) build

install: $(BUILT)/sidelane $(BUILT)/libsidelane.so
	install -D -m 755 -t '$(ROOT)/bin' $(BUILT)/sidelane
	install -D -m 644 -t '$(ROOT)/lib' $(BUILT)/libsidelane.so
	install -D -m 644 -t '$(ROOT)/include' include/sdp_sock.h
	install -D -m 644 -t '$(ROOT)/share/doc/sidelane' LICENSE README.md CHANGELOG.md CONTRIBUTING.md
	install -D -m 644 -t '$(ROOT)/share/doc/sidelane/docs' docs/*
	install -D -m 644 -t '$(ROOT)/share/doc/sidelane/examples' config/*.conf packaging/tmpfiles.conf
	umask 022 && mkdir -p '$(ROOT)/lib/pkgconfig' && \
	  $(FILL_IN) packaging/sidelane.pc.in >'$(ROOT)/lib/pkgconfig/sidelane.pc' && \
	  $(FILL_IN) packaging/systemd-drop-in.conf.in >'$(ROOT)/share/doc/sidelane/examples/systemd-drop-in.conf' && \
	  $(BUILT)/sidelane manuals '$(ROOT)/share'

uninstall:
	rm -f '$(ROOT)/bin/sidelane' '$(ROOT)/lib/libsidelane.so' '$(ROOT)/lib/pkgconfig/sidelane.pc' \
	  '$(ROOT)/include/sdp_sock.h' '$(ROOT)/share/man/man1/sidelane.1' '$(ROOT)/share/man/man1/'sidelane-*.1 \
	  '$(ROOT)/share/bash-completion/completions/sidelane' '$(ROOT)/share/zsh/vendor-completions/_sidelane' \
	  '$(ROOT)/share/fish/vendor_completions.d/sidelane.fish'
	rm -rf '$(ROOT)/share/doc/sidelane'

deb: build
	packaging/build-package deb $(VERSION) $(BUILT) target

# zig links against any release of glibc, so the packages run on systems that are older than this one.
dist: packages-build packages-dist $(DIST_TOOLS)/cargo-zigbuild
	PATH='$(abspath $(DIST_TOOLS))':$$PATH BINDGEN_EXTRA_CLANG_ARGS='$(HOST_HEADERS)' \
	  cargo zigbuild --release --locked --target $(DIST_TARGET).$(OLDEST_GLIBC)
	rm -rf target/dist && mkdir target/dist
	for kind in deb rpm tar; do packaging/build-package $$kind $(VERSION) target/$(DIST_TARGET)/release target/dist || exit; done
	@ls target/dist/*

$(DIST_TOOLS)/cargo-zigbuild: packaging/dist-tools.txt
	$(PYTHON) -m venv $(dir $(DIST_TOOLS))
	$(DIST_TOOLS)/pip install --quiet --requirement $<
	@touch $@
