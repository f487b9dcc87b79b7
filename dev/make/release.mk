# `make test-release` builds the last release from the git history, and compares today's build with it.
# RELEASE_COMMIT names another commit to compare with.
.PHONY: release-programs test-release

RELEASE_COMMIT ?= bb004cf
RELEASE_FOLDER := build/release-$(RELEASE_COMMIT)
# Arguments for the release's own Makefile. Its results do not depend on optimisation, so only the kernels get any,
# and the emulated build shares the host code of the CPU build and needs no sanitizer.
RELEASE_SETTINGS := WERROR=0 flags_host=-O0 PLAIN_RELEASE=-O0 CHECKED_LINK=-no-pie CHECKED='-O1 -U_FORTIFY_SOURCE' SANITIZERS= 'CHECKED_HOST_OBJECTS=$$(HOST_OBJECTS)'

ifneq ($(filter release-programs test-release,$(MAKECMDGOALS)),)
build/mpi.found: $(if $(filter 1,$(NO_USE_MPI)),,build/openmpi.found)
endif

# Only the two programs are kept, because build.mk reads every dependency file under build/.
$(RELEASE_FOLDER)/built: | build/mpi.found build/blas.found
	@git cat-file -e '$(RELEASE_COMMIT)^{commit}' 2>/dev/null || { \
	    echo "make test-release builds commit $(RELEASE_COMMIT), which this copy's history lacks." \
	         "Use a full git clone, or run: git fetch --unshallow" >&2; exit 1; }
	@rm -rf $(@D) && mkdir -p $(@D)/cpu $(@D)/emulated-bf16 && git archive $(RELEASE_COMMIT) | tar -x -C $(@D)
	+@trap 'rm -rf $(@D)/build' EXIT && \
	    $(MAKE) -C $(@D) $(RELEASE_SETTINGS) build/emulated-bf16/train_gpt2 build/cpu/train_gpt2 && \
	    for b in cpu emulated-bf16; do mv $(@D)/build/$$b/train_gpt2 $(@D)/$$b/; done
	@touch $@

release-programs: $(RELEASE_FOLDER)/built

# EXACT=1 is for a change that must move nothing: results and state files must be the same, and no memory plan larger.
test-release: release-programs build/cpu/train_gpt2 build/emulated-bf16/train_gpt2 .deps/test/installed
	RELEASE_FOLDER=$(RELEASE_FOLDER) $(PYTEST) $(IN_PARALLEL) -m release dev/test/cli/test_release.py
