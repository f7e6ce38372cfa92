# make install, make uninstall and make deb. docs/install.md describes them.

PREFIX ?= /usr/local
DESTDIR ?=
ROOT = $(DESTDIR)$(PREFIX)
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
PRODUCTS := target/release/sidelane target/release/libsidelane.so
FILL_IN = sed -e 's|@PREFIX@|$(PREFIX)|' -e 's|@VERSION@|$(VERSION)|'

.PHONY: install uninstall deb

# Only what is missing is built, so that `sudo make install` does not run cargo as root after `make`.
$(PRODUCTS):
	$(MAKE) build

install: $(PRODUCTS)
	install -D -m 755 -t '$(ROOT)/bin' target/release/sidelane
	install -D -m 644 -t '$(ROOT)/lib' target/release/libsidelane.so
	install -D -m 644 -t '$(ROOT)/include' include/sdp_sock.h
	install -D -m 644 -t '$(ROOT)/share/doc/sidelane' LICENSE README.md
	install -D -m 644 -t '$(ROOT)/share/doc/sidelane/docs' docs/*
	install -D -m 644 -t '$(ROOT)/share/doc/sidelane/examples' config/*.conf
	umask 022 && mkdir -p '$(ROOT)/lib/pkgconfig' && \
	  $(FILL_IN) packaging/sidelane.pc.in >'$(ROOT)/lib/pkgconfig/sidelane.pc' && \
	  $(FILL_IN) packaging/systemd-drop-in.conf.in >'$(ROOT)/share/doc/sidelane/examples/systemd-drop-in.conf' && \
	  target/release/sidelane manuals '$(ROOT)/share'

uninstall:
	rm -f '$(ROOT)/bin/sidelane' '$(ROOT)/lib/libsidelane.so' '$(ROOT)/lib/pkgconfig/sidelane.pc' \
	  '$(ROOT)/include/sdp_sock.h' '$(ROOT)/share/man/man1/sidelane.1' '$(ROOT)/share/man/man1/'sidelane-*.1 \
	  '$(ROOT)/share/bash-completion/completions/sidelane' '$(ROOT)/share/zsh/vendor-completions/_sidelane' \
	  '$(ROOT)/share/fish/vendor_completions.d/sidelane.fish'
	rm -rf '$(ROOT)/share/doc/sidelane'

deb: build
	packaging/build-deb $(VERSION) target
