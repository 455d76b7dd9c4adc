#!/usr/bin/env bash
# Installs the tools of the named groups, or of all that CI needs, on Debian 12.
# What is already there is left alone, so make calls this freely.
#
# Debian packages go to the system. Everything else goes to $EGRESS_GUARD_CACHE,
# whose bin directory the Makefile puts on PATH.
set -euo pipefail

cache=${EGRESS_GUARD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/egress-guard}
as_root=$(dirname "$0")/as-root.sh

install_group() {
	case $1 in
	base)
		debian make git ca-certificates
		# Any Go from 1.21 on fetches the release that go.mod names.
		command -v go >/dev/null || debian golang-go
		;;
	bpf)
		debian clang-16 llvm-16 libbpf-dev linux-libc-dev
		;;
	lint)
		debian shellcheck
		go_tool golangci-lint github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
		;;
	race)
		debian gcc libc6-dev
		;;
	outside)
		debian curl python3 python3-requests default-jdk-headless nghttp2-client openssl \
			iproute2 nftables runc busybox-static redis-server prometheus systemd tmux iptables
		command -v node >/dev/null || debian nodejs
		conda_tool deno deno=2.8
		conda_tool bun bun
		install_group helm
		go_tool h2spec github.com/summerwind/h2spec/cmd/h2spec@v2.2.1+incompatible
		go_tool grpc-interop-client google.golang.org/grpc/interop/client@v1.85.0
		go_tool grpc-interop-server google.golang.org/grpc/interop/server@v1.85.0
		;;
	platform)
		debian nginx-light python3-flask python3-requests gunicorn redis-server
		command -v node >/dev/null || debian nodejs
		command -v npm >/dev/null || debian npm
		conda_tool deno deno=2.8
		npm_packages platform "$(dirname "$0")/../tests/platform/testdata"
		npm_packages propagation "$(dirname "$0")/../tests/platform/testdata/propagation"
		;;
	vm)
		debian qemu-system-x86 busybox-static kmod cpio xz-utils
		;;
	vm-arm64)
		install_group vm
		debian qemu-system-arm
		;;
	bench)
		debian haproxy nginx-light wrk nghttp2-client redis-server
		;;
	soak)
		debian redis-server
		;;
	helm)
		conda_tool helm kubernetes-helm=4.2
		;;
	k8s)
		install_group helm
		debian containerd runc containernetworking-plugins iptables iproute2 nftables curl openssl
		conda_tool etcd etcd=3.4
		conda_tool kubectl kubernetes-client=1.34
		for program in kubelet kube-proxy; do
			conda_tool "$program" kubernetes-node=1.34
		done
		for program in kube-apiserver kube-controller-manager kube-scheduler; do
			conda_tool "$program" kubernetes-server=1.34
		done
		;;
	*)
		fail "no group '$1': choose from base, bpf, lint, race, outside, platform, vm, vm-arm64, bench, soak, helm and k8s"
		;;
	esac
}

fail() {
	echo "install-tools: $*" >&2
	exit 1
}

# debian PACKAGE... installs those that are missing.
debian() {
	command -v apt-get >/dev/null || fail "this is not Debian: use the Vagrantfile, or a Debian 12 machine"
	local package missing=()
	for package; do
		[[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
	done
	((${#missing[@]})) || return 0

	echo "install-tools: installing ${missing[*]}"
	if [[ -z ${apt_updated-} ]]; then
		"$as_root" apt-get -qq update
		apt_updated=1
	fi
	without_services "$as_root" env DEBIAN_FRONTEND=noninteractive \
		apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends "${missing[@]}" >/dev/null
}

# without_services COMMAND... keeps new packages from starting their daemons,
# now or at the next boot: the tests start their own. A machine that has its own
# policy-rc.d keeps it.
without_services() (
	policy=/usr/sbin/policy-rc.d
	if [[ ! -e $policy ]]; then
		trap '"$as_root" rm -f "$policy"' EXIT
		printf '#!/bin/sh\nexit 101\n' | "$as_root" install -m 755 /dev/stdin "$policy"
	fi
	before=$(enabled_services)
	"$@"
	for service in $(comm -13 <(echo "$before") <(enabled_services)); do
		"$as_root" systemctl --quiet disable "$service"
	done
)

enabled_services() {
	if [[ -d /run/systemd/system ]]; then
		find /etc/systemd/system/multi-user.target.wants -name '*.service' -printf '%f\n' | sort
	fi
}

# conda_tool PROGRAM SPEC links one program of a conda-forge package into bin.
# The rest of its environment stays off PATH.
conda_tool() {
	local prefix=$cache/conda/${2//=/-}
	if [[ ! -x $prefix/bin/$1 ]]; then
		command -v micromamba >/dev/null || fail "$1 comes from conda-forge: install micromamba first"
		echo "install-tools: installing $2"
		rm -rf "$prefix"
		micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "$2"
	fi
	ln -sfn "$prefix/bin/$1" "$cache/bin/$1"
}

# go_tool NAME PACKAGE@VERSION builds a Go program, and links it into bin as NAME.
go_tool() {
	local package=${2%@*} dir=$cache/go/$1-${2#*@}
	if [[ ! -x $dir/${package##*/} ]]; then
		echo "install-tools: building $2"
		CGO_ENABLED=0 GOBIN=$dir go install "$2"
	fi
	ln -sfn "$dir/${package##*/}" "$cache/bin/$1"
}

# npm_packages NAME DIR installs what DIR's lock file pins, into npm/NAME.
# No package's own scripts are run.
npm_packages() {
	local prefix=$cache/npm/$1
	if ! cmp -s "$2/package-lock.json" "$prefix/installed.json"; then
		echo "install-tools: installing the npm packages of $1"
		rm -rf "$prefix"
		mkdir -p "$prefix"
		cp "$2/package.json" "$2/package-lock.json" "$prefix"
		(cd "$prefix" && npm ci --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel=error)
		cp "$2/package-lock.json" "$prefix/installed.json"
	fi
}

(($#)) || set -- base bpf lint race outside platform vm
mkdir -p "$cache/bin"
for group; do
	install_group "$group"
done
