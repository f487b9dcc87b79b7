# Installing, packaging, and llm.c's starter files.
.PHONY: install uninstall test-install dist starter

PREFIX ?= /usr/local
BIN = $(DESTDIR)$(PREFIX)/bin
DOC = $(DESTDIR)$(PREFIX)/share/doc/train_gpt2
DIST_NAME = train_gpt2-$(shell sed -n 's/.*kVersion = "\(.*\)";/\1/p' llmc/*/*.h)

install: $(foreach p,train_gpt2 train_llama,$p $pbf16 $(if $(HAVE_NVCC),$pcu))
	install -D -t '$(BIN)' $^
	install -D -m 644 -t '$(DOC)' README.md LICENSE
	install -D -m 644 -t '$(DOC)/docs' docs/*.md
	install -D -m 644 -t '$(DOC)/docs/images' docs/images/*
	@echo "gpt2tool is a Python package: pip install '$(CURDIR)/dev/tools'"

# Installs the latest commit as a user would, and runs the result outside the checkout.
test-install: .deps/test/installed
	$(PYTEST) dev/test/install

uninstall:
	rm -rf $(foreach p,train_gpt2 train_llama,'$(BIN)/$p' '$(BIN)/$pbf16' '$(BIN)/$pcu') '$(DOC)'

dist:
	@test -e .git || { echo "make dist packs the latest commit, and needs a git checkout" >&2; exit 1; }
	git archive --prefix=$(DIST_NAME)/ -o $(DIST_NAME).tar.gz HEAD

# SHAKESPEARE names a local copy of the text, in place of its download.
starter: .deps/tools/installed
	.deps/tools/bin/gpt2tool import openai-community/gpt2 -o gpt2_124M_bf16.bin --dtype bf16
	.deps/tools/bin/gpt2tool prepare tinyshakespeare $(if $(SHAKESPEARE),--from '$(SHAKESPEARE)')
