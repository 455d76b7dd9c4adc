#!/usr/bin/env bash
# Runs bin/e2e.test and bin/rush.test against bin/egress-guard on each kernel,
# side by side; make test-vm builds them, and the last release. 6.1 has only
# clsact, and 6.12 has TCX. Arguments go to the test binaries. With ARCH=arm64
# all the programs are those in bin/arm64.
set -euo pipefail
cd "$(dirname "$0")/../e2e"

flags=("$@")
read -ra kernels <<<"${KERNELS:-6.1 6.12}"
released=${EGRESS_GUARD_TEST_RELEASED:?run this through make test-vm}
arch=${ARCH:-amd64} bin=../../bin
if [[ $arch != amd64 ]]; then
	bin+=/$arch
	released=$bin/${released##*/}
fi

# boot TESTS [OPTION]... runs one test binary in a VM with those options.
boot() {
	../vm/run.sh --kernel "$kernel" --arch "$arch" --memory 4G --timeout 61m "${@:2}" \
		--copy "$bin/$1" --copy "$bin/egress-guard" \
		--env EGRESS_GUARD_TEST_BINARY=/run/vm/bin/egress-guard \
		--copy "$released" --env "EGRESS_GUARD_TEST_RELEASED=/run/vm/bin/${released##*/}" \
		--module br_netfilter \
		"$1" -test.timeout 60m "${flags[@]}" 2>&1 | sed -u "s/^/[$kernel] /"
}

suite() {
	local status=0
	boot e2e.test || status=1
	boot rush.test --count-time || status=1
	return "$status"
}

../../scripts/install-tools.sh vm
[[ $arch == amd64 ]] || ../../scripts/install-tools.sh "vm-$arch"
declare -A pids
for kernel in "${kernels[@]}"; do
	suite &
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
