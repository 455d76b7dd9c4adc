# The targets that package and deploy. The Makefile includes this.

ARCHS ?= amd64 arm64
IMAGE ?= localhost/egress-guard:$(VERSION)
IMAGE_ARCHIVE ?= dist/egress-guard-image.tar
PREFIX ?= /usr/local
DESTDIR ?=
K8S_SETUP ?= cgroupfs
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
dist: build $(ARCHS:%=bin/linux-%/egress-guard) ## Build release archives for ARCHS, the chart and checksums in dist/
	$(TOOLS) helm
	deploy/dist.sh $(VERSION) $(CHART_VERSION) $(ARCHS)

.PHONY: install
install: build ## Install the binary, completions, systemd unit and manual under PREFIX
	@as_root=$$(mkdir -p '$(DESTDIR)$(PREFIX)' 2>/dev/null && [[ -w '$(DESTDIR)$(PREFIX)' ]] || echo '$(AS_ROOT)'); \
	$${as_root:+"$$as_root"} deploy/install.sh $(BINARY) '$(DESTDIR)$(PREFIX)' '$(PREFIX)'

# Each set-up has a directory of its own, so that both can run at once.
K8S_DIR = bin/k8s/$(K8S_SETUP)

.PHONY: test-k8s
test-k8s: ## Test the image and the chart on a real kubelet, under QEMU; K8S_SETUP is cgroupfs or systemd
	$(TOOLS) k8s
	go build -ldflags '$(LDFLAGS)' -o $(K8S_DIR)/egress-guard ./cmd/egress-guard
	go build -ldflags '-s -w' -o $(K8S_DIR)/ ./tests/k8s/function ./tests/k8s/pause
	for name in egress-guard function pause; do \
		go run ./deploy/image -name localhost/$$name:devel -out $(K8S_DIR)/$$name.tar $(HOST_ARCH)=$(K8S_DIR)/$$name; \
	done
	go test -c -tags k8s -ldflags '-s -w' -o $(K8S_DIR)/k8s.test ./tests/k8s
	cd tests/k8s && ../vm/run.sh --memory 4G --timeout 45m --copy ../../$(K8S_DIR)/k8s.test \
		$(if $(filter systemd,$(K8S_SETUP)),--systemd) $(K8SFLAGS) ./cluster.sh $(K8S_SETUP) k8s.test -test.v
