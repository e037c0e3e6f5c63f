# Mounts and containers need root, so other users build as themselves and run through sudo.
export PATH := $(PATH):$(HOME)/.cargo/bin:/usr/sbin:/sbin
ifneq ($(shell id -u),0)
SUDO := sudo -E env "PATH=$(PATH)"
AS_ROOT := --config 'target."cfg(unix)".runner = ["sudo", "-E", "env", "PATH=$(PATH)"]'
endif
BENCH := $(SUDO) target/release/lazuli-bench
SOAK := LAZULI_SOAK=full LAZULI_TEST_BINARY=$(CURDIR)/target/release/lazuli \
  cargo test --workspace --locked $(AS_ROOT) --test soak -- --nocapture
OTHER_TARGETS := aarch64-unknown-linux-gnu aarch64-apple-darwin

.PHONY: build setup lint test soak fuzz dist cross bench-tools demo demo-vm bench
.NOTPARALLEL:

build: setup
	cargo build --release --locked

setup:
	@smoke/setup.sh

lint: setup
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --all-features --locked -- --deny warnings
	grep -rlIZ --exclude-dir=target --exclude-dir=.git -E '^#!(/usr)?/bin/(env )?(ba)?sh$$' . \
	  --exclude='*.rs' --exclude='*.md' | xargs -0 shellcheck

test: lint bench-tools
	LAZULI_GUEST_BINARY=$(CURDIR)/target/release/lazuli cargo test --workspace --locked $(AS_ROOT)

# The pauses on the host are measured with nothing else running.
soak: bench-tools
	$(SOAK) on_the_host
	$(SOAK) --skip on_the_host

fuzz: setup
	fuzz/run.sh $(or $(SECONDS),600) $(or $(JOBS),$(shell nproc))

dist: setup
	misc/debian/build.sh

# Type-checks the binary for other systems. Their C libraries are not compiled.
cross:
	rustup target add $(OTHER_TARGETS)
	for target in $(OTHER_TARGETS); do \
	  env "CC_$$target=true" "AR_$$target=true" cargo check --locked --target $$target || exit; \
	done

bench-tools: setup
	cargo build --release --locked --package lazuli --package lazuli-bench
	@mkdir -p target/bench

demo: bench-tools
	@$(BENCH) demo

demo-vm: bench-tools
	@$(BENCH) vm --parts python
	@cat target/bench/vm.md

# For example: make bench ARGS='--images cuda --contenders hot,lazuli --links far'
bench: bench-tools
	@$(BENCH) start $(ARGS)

# bench-convert, bench-fleet, bench-guest, bench-node, bench-paths and bench-vm
bench-%: bench-tools
	@$(BENCH) $* $(ARGS)
