# `make help` lists the targets. build, demo and test need only Go, git and make;
# the others install their tools through scripts/install-tools.sh.

SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
.DEFAULT_GOAL := build
MAKEFLAGS += --no-print-directory

BINARY := bin/egress-guard
RACE_BINARY := bin/egress-guard-race
# The tests take over live from this commit, which they need in git's history.
RELEASED := d28b743
RELEASED_BINARY := bin/egress-guard-$(RELEASED)
VERSION ?= $(shell git describe --tags --dirty 2>/dev/null || echo devel)
COMMIT ?= $(shell git rev-parse --short=12 HEAD 2>/dev/null || echo unknown)
LDFLAGS = -s -w -X main.version=$(VERSION) -X main.commit=$(COMMIT)

FUZZTIME ?= 30s
FUZZCASES ?= 2000
SOAKTIME ?= 15m
SOAKSEED ?= 0
BENCHFLAGS ?=
VMFLAGS ?=
ARCH ?= amd64
VM_BIN = bin$(if $(filter-out amd64,$(ARCH)),/$(ARCH))

export CGO_ENABLED := 0
export EGRESS_GUARD_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/egress-guard
export PATH := $(EGRESS_GUARD_CACHE)/bin:$(PATH):/usr/sbin:/sbin
# Only the benchmarks take another binary from the environment.
BENCH_BINARY := $(abspath $(or $(EGRESS_GUARD_TEST_BINARY),$(BINARY)))
export EGRESS_GUARD_TEST_BINARY := $(CURDIR)/$(BINARY)
export EGRESS_GUARD_TEST_RELEASED := $(CURDIR)/$(RELEASED_BINARY)

# Only finished programs run as root, never the go command, so that root owns
# nothing in the checkout or in Go's caches.
AS_ROOT := $(CURDIR)/scripts/as-root.sh
GO_TEST_AS_ROOT := go test -count=1 -exec '$(AS_ROOT)'
TOOLS := scripts/install-tools.sh

UNIT_PACKAGES = $(shell go list ./... | grep -v '^egress-guard/tests/')
# The state machine and its simulation start no goroutine.
RACE_PACKAGES = $(filter-out %/gate/direct,$(UNIT_PACKAGES))
OUTSIDE_PACKAGES = $(sort $(dir $(shell grep -rlE '^//go:build (.* )?outside' --include='*_test.go' .)))
# The names of the tests in some files of tests/e2e, as a pattern.
e2e_tests = $(shell grep -hoP '^func \KTest\w+' $(1:%=tests/e2e/%_test.go) | paste -sd '|')
RACE_E2E_TESTS = $(call e2e_tests,upgrade reload exit survival takeover answers)
# These are about hooks, helpers, sockets, the verifier and the scheduler, in which kernels differ.
KERNEL_E2E_TESTS = $(call e2e_tests,adoption answers arrivals attachment balancer cast crash destinations held interfaces \
	long_segments neighbours netfilter notrack released rush/rush seats slots stacked stall takeover transparency verifier wakeup)
BUILD_TAGS := outside,platform,bench,soak,k8s,vm
SCRIPTS = $(shell git grep -lE --untracked '^.!/.*\b(ba)?sh\b' -- ':!*.go' ':!*.md')

.PHONY: help
help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

.PHONY: build
build: ## Build bin/egress-guard, a static binary
	go build -ldflags '$(LDFLAGS)' -o $(BINARY) ./cmd/egress-guard

.PHONY: released
released: $(RELEASED_BINARY) ## Build the last release from git's history, and print its path
	@echo '$(EGRESS_GUARD_TEST_RELEASED)'

$(RELEASED_BINARY):
	source=$$(mktemp -d); trap 'rm -rf "$$source"' EXIT; \
	git archive $(RELEASED) | tar -x -C "$$source"; \
	go build -C "$$source" -buildvcs=false -ldflags '-s -w -X main.version=$(RELEASED)' -o '$(CURDIR)/$@' ./cmd/egress-guard

.PHONY: demo
demo: build ## Watch a real call loop being stopped
	@'$(AS_ROOT)' $(BINARY) demo

.PHONY: test
test: test-unit test-e2e ## Run the unit and real-kernel tests

.PHONY: test-all
test-all: test test-outside test-platform ## Also run test-outside, -platform, -systemd, -race and -kernels
	$(TOOLS) race vm
	$(MAKE) -j2 test-systemd build-race # the first mostly waits, and the second only compiles
	$(MAKE) test-race test-kernels

.PHONY: test-unit
test-unit: ## Run the tests that need no root
	go test $(UNIT_PACKAGES)

.PHONY: test-e2e
test-e2e: build $(RELEASED_BINARY) ## Drive the binary on this machine's kernel
	$(GO_TEST_AS_ROOT) -p 1 ./tests/e2e/...

.PHONY: test-outside
test-outside: build $(RELEASED_BINARY) ## Test with real runtimes, servers and conformance suites
	$(TOOLS) outside
	$(GO_TEST_AS_ROOT) -tags outside $(OUTSIDE_PACKAGES)

.PHONY: test-platform
test-platform: build ## Run loops of Deno, Node and Python functions behind nginx
	$(TOOLS) platform
	$(GO_TEST_AS_ROOT) -tags platform ./tests/platform

.PHONY: build-race
build-race:
	$(TOOLS) race
	CGO_ENABLED=1 nice go build -race -o $(RACE_BINARY) ./cmd/egress-guard

.PHONY: test-race
test-race: build-race ## Run the unit, upgrade, reload and exit tests under the race detector
	CGO_ENABLED=1 go test -race $(RACE_PACKAGES)
	EGRESS_GUARD_TEST_BINARY='$(CURDIR)/$(RACE_BINARY)' $(GO_TEST_AS_ROOT) ./tests/e2e -run '^($(RACE_E2E_TESTS))$$'

.PHONY: test-vm
test-vm: ## Run test-e2e on Linux 6.1 and 6.12, under QEMU; ARCH=arm64 chooses that machine
	GOARCH=$(ARCH) $(MAKE) build $(VM_BIN)/egress-guard-$(RELEASED) BINARY=$(VM_BIN)/egress-guard RELEASED_BINARY=$(VM_BIN)/egress-guard-$(RELEASED)
	GOARCH=$(ARCH) go test -c -tags vm -ldflags '-s -w' -o $(VM_BIN)/ ./tests/e2e/...
	ARCH=$(ARCH) tests/vm/suite.sh $(VMFLAGS)

.PHONY: test-kernels
test-kernels: ## Run the part of test-vm in which kernels differ
	$(MAKE) test-vm VMFLAGS="-test.run '^($(KERNEL_E2E_TESTS))\$$\$$' $(VMFLAGS)"

.PHONY: test-systemd
test-systemd: build ## Start, upgrade and crash the systemd unit, under QEMU
	$(TOOLS) outside
	tests/vm/run.sh --systemd --timeout 10m --copy $(BINARY) tests/vm/systemd.sh

.PHONY: bench
bench: bench-proxy bench-apart bench-limiter bench-inbound bench-control bench-floods ## Run every benchmark; see docs/performance.md

bench-proxy bench-apart bench-inbound bench-control bench-floods: export EGRESS_GUARD_TEST_BINARY := $(BENCH_BINARY)

.PHONY: bench-proxy
bench-proxy: build ## Measure the guard beside HAProxy and nginx, all on one core; takes BENCHFLAGS
	$(TOOLS) bench
	$(GO_TEST_AS_ROOT) -v -timeout 0 -tags bench ./tests/bench -run '^TestBench$$' -args $(BENCHFLAGS)

.PHONY: bench-apart
bench-apart: build ## Measure the guard on a core of its own, as rules, traces and functions grow
	$(TOOLS) bench
	$(GO_TEST_AS_ROOT) -v -timeout 0 -tags bench ./tests/bench -run '^TestBench$$' -args -placement apart -rounds 3 $(BENCHFLAGS)

.PHONY: bench-limiter
bench-limiter: ## Measure the table of traces, and the shared store
	$(TOOLS) bench
	go test ./userspace/limiter -run '^$$' -bench 'Charge'
	go test ./userspace/limiter -run '^$$' -bench 'Million|HandOver' -benchtime 1x
	$(GO_TEST_AS_ROOT) -tags outside ./tests/outside -run '^$$' -bench '^BenchmarkStore$$' -benchtime 100000x

.PHONY: bench-inbound
bench-inbound: build ## Measure what reading and holding add to an arrival
	$(TOOLS) bench
	$(GO_TEST_AS_ROOT) -v -timeout 0 -tags bench ./tests/bench -run '^TestInboundCost$$' -args $(BENCHFLAGS)

.PHONY: bench-control
bench-control: build ## Measure what reloads, pod churn and top add to another function's calls
	$(TOOLS) bench
	$(GO_TEST_AS_ROOT) -v -timeout 0 -tags bench ./tests/bench -run '^TestControlPlaneCost$$' -args $(BENCHFLAGS)

.PHONY: bench-floods
bench-floods: build ## Measure a neighbour's calls beside each kind of flood
	$(TOOLS) bench
	$(GO_TEST_AS_ROOT) -v -timeout 0 -tags bench ./tests/bench -run '^TestFloods$$' -args $(BENCHFLAGS)

.PHONY: soak
soak: build ## Run agents through reloads, container churn and random faults for SOAKTIME; takes SOAKSEED
	$(TOOLS) soak
	$(GO_TEST_AS_ROOT) -tags soak -timeout 0 -v ./tests/soak -parallel 2 -duration $(SOAKTIME) -seed $(SOAKSEED)

.PHONY: fuzz
fuzz: ## Run every property test on FUZZCASES fresh cases, and every fuzz target for FUZZTIME
	scripts/properties.sh $(FUZZCASES)
	scripts/fuzz.sh $(FUZZTIME)

.PHONY: generate
generate: ## Compile bpf/ into the objects under loader/
	$(TOOLS) bpf
	go generate ./loader

.PHONY: check-generated
check-generated: generate ## Fail if the committed objects do not match the C
	@stale=$$(git status --porcelain -- 'loader/*_bpfel*'); \
	if [ -n "$$stale" ]; then \
		printf '%s\n' "$$stale" 'These files did not match bpf/. They are rebuilt now: commit them.' >&2; \
		exit 1; \
	fi

.PHONY: lint
lint: ## Run go vet, golangci-lint and shellcheck
	$(TOOLS) lint
	go vet -tags $(BUILD_TAGS) ./...
	golangci-lint run --build-tags $(BUILD_TAGS) ./...
	shellcheck $(SCRIPTS)

.PHONY: clean
clean: ## Remove what was built
	rm -rf bin dist

include deploy/deploy.mk
