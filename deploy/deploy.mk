# The targets that package and deploy. The Makefile includes this.

ARCHS ?= amd64 arm64
IMAGE ?= localhost/egress-guard:$(VERSION)
IMAGE_ARCHIVE ?= dist/egress-guard-image.tar
PREFIX ?= /usr/local
DESTDIR ?=
K8SFLAGS ?=

HOST_ARCH = $(shell go env GOHOSTARCH)
# A chart's version must be a semantic one, which only a tag gives.
CHART_VERSION = $(or $(patsubst v%,%,$(filter v%,$(VERSION))),0.0.0)

bin/linux-%/egress-guard: FORCE
	GOOS=linux GOARCH=$* go build -ldflags '$(LDFLAGS)' -o $@ ./cmd/egress-guard

.PHONY: FORCE
FORCE:

.PHONY: image
image: $(ARCHS:%=bin/linux-%/egress-guard) ## Build an OCI archive of IMAGE for ARCHS, with no Docker
	mkdir -p $(dir $(IMAGE_ARCHIVE))
	go run ./deploy/image -name $(IMAGE) -out $(IMAGE_ARCHIVE) $(foreach arch,$(ARCHS),$(arch)=bin/linux-$(arch)/egress-guard)

.PHONY: manifest
manifest: ## Render deploy/egress-guard.yaml from the chart
	$(TOOLS) helm
	deploy/manifest.sh >deploy/egress-guard.yaml

.PHONY: dist
dist: build $(ARCHS:%=bin/linux-%/egress-guard) ## Build release archives, the chart and checksums in dist/
	$(TOOLS) helm
	deploy/dist.sh $(VERSION) $(CHART_VERSION) $(ARCHS)

.PHONY: install
install: build ## Install the binary, completions and systemd unit under PREFIX
	@as_root=$$(mkdir -p '$(DESTDIR)$(PREFIX)' 2>/dev/null && [[ -w '$(DESTDIR)$(PREFIX)' ]] || echo '$(AS_ROOT)'); \
	$${as_root:+"$$as_root"} deploy/install.sh $(BINARY) '$(DESTDIR)$(PREFIX)' '$(PREFIX)'

.PHONY: test-k8s
test-k8s: ## Test the image and the chart on a real kubelet, under QEMU
	$(TOOLS) k8s
	$(MAKE) image ARCHS=$(HOST_ARCH) IMAGE=localhost/egress-guard:test IMAGE_ARCHIVE=bin/k8s/agent.tar
	go build -ldflags '-s -w' -o bin/k8s/function ./tests/k8s/function
	cp bin/k8s/function bin/k8s/pause
	for name in function pause; do \
		go run ./deploy/image -name localhost/$$name:test -out bin/k8s/$$name.tar $(HOST_ARCH)=bin/k8s/$$name; \
	done
	go test -c -tags k8s -ldflags '-s -w' -o bin/k8s/k8s.test ./tests/k8s
	cd tests/k8s && ../vm/run.sh --memory 4G --timeout 45m --copy ../../bin/k8s/k8s.test $(K8SFLAGS) ./cluster.sh k8s.test -test.v
