#!/usr/bin/env bash
# Runs bin/e2e.test against bin/egress-guard on each kernel, side by side; make
# test-vm builds both, and the last release. 6.1 has only clsact, and 6.12 has
# TCX. Arguments go to the test binary. With ARCH=arm64 all three programs are
# those in bin/arm64.
set -euo pipefail
cd "$(dirname "$0")/../e2e"

read -ra kernels <<<"${KERNELS:-6.1 6.12}"
released=${EGRESS_GUARD_TEST_RELEASED:?run this through make test-vm}
arch=${ARCH:-amd64} bin=../../bin
if [[ $arch != amd64 ]]; then
	bin+=/$arch
	released=$bin/${released##*/}
fi

suite() {
	../vm/run.sh --kernel "$kernel" --arch "$arch" --memory 4G --timeout 61m \
		--copy "$bin/e2e.test" --copy "$bin/egress-guard" \
		--env EGRESS_GUARD_TEST_BINARY=/run/vm/bin/egress-guard \
		--copy "$released" --env "EGRESS_GUARD_TEST_RELEASED=/run/vm/bin/${released##*/}" \
		--module br_netfilter \
		e2e.test -test.timeout 60m "$@" 2>&1 | sed -u "s/^/[$kernel] /"
}

../../scripts/install-tools.sh vm
[[ $arch == amd64 ]] || ../../scripts/install-tools.sh "vm-$arch"
declare -A pids
for kernel in "${kernels[@]}"; do
	suite "$@" &
	pids[$kernel]=$!
done

status=0
for kernel in "${kernels[@]}"; do
	if wait "${pids[$kernel]}"; then
		echo "Linux $kernel: passed, after ${SECONDS}s"
	else
		echo "Linux $kernel: FAILED, after ${SECONDS}s"
		status=1
	fi
done
exit "$status"
