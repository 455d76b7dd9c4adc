#!/usr/bin/env bash
set -euo pipefail

usage() {
	cat <<'END'
Usage: tests/vm/run.sh [OPTION]... [--] COMMAND [ARG]...

Boots a Debian kernel under QEMU and runs COMMAND there as root, in the current
directory. Its output and exit status become ours. It needs no root on the host.

The VM sees the host's files, but its changes to them stay in its memory. It has
no network device. Kernel modules load on demand. COMMAND gets PATH and every
EGRESS_GUARD_* variable; under emulation EGRESS_GUARD_TEST_SLOW is 1.

  --kernel SERIES   6.1 or 6.12 (default 6.12)
  --arch NAME       amd64 (default), or arm64, where only static programs run
  --memory SIZE     default 2G
  --cpus N          default 1
  --timeout TIME    give up after this long, with status 124 (default 30m)
  --share DIR       let changes in DIR reach the host; may be repeated
  --copy FILE       copy a program to /run/vm/bin, which is in memory and first
                    on PATH; may be repeated
  --env NAME=VALUE  set a variable; may be repeated
  --module NAME     load a module that nothing loads on demand; may be repeated
  --count-time      under emulation, let each instruction take a nanosecond by
                    the VM's clock, so that it seems as fast as a real machine
  --systemd         make systemd process 1, with no units but those that COMMAND
                    puts in /run/vm/units
END
}

kernel=6.12 arch=amd64 memory=2G cpus=1 timeout=30m systemd=false clock=() shares=() copies=() variables=() modules=()
while [[ ${1-} == -* ]]; do
	case $1 in
	--kernel) kernel=$2 ;;
	--arch) arch=$2 ;;
	--memory) memory=$2 ;;
	--cpus) cpus=$2 ;;
	--timeout) timeout=$2 ;;
	--share) shares+=("$(realpath -e "$2")") ;;
	--copy) copies+=("$(realpath -es "$2")") ;;
	--env) variables+=("$2") ;;
	--module) modules+=("$2") ;;
	--count-time) clock=(-icount shift=0) && shift && continue ;;
	--systemd) systemd=true && shift && continue ;;
	-h | --help) usage && exit ;;
	--) shift && break ;;
	*) usage >&2 && exit 2 ;;
	esac
	shift 2
done
(($#)) || { usage >&2 && exit 2; }

here=$(realpath "$(dirname "$0")")
case $arch in
amd64) tools=vm emulator=qemu-system-x86_64 console=ttyS0 ;;
arm64) tools=vm-arm64 emulator=qemu-system-aarch64 console=ttyAMA0 ;;
*) usage >&2 && exit 2 ;;
esac
"$here/../../scripts/install-tools.sh" "$tools" >&2
kernel_dir=$("$here/fetch-kernel.sh" "$kernel" "$arch")

job=$(mktemp -d)
qemu_pid=
trap '[[ -z $qemu_pid ]] || kill "$qemu_pid"; rm -rf "$job"' EXIT

if [[ $arch == arm64 ]]; then
	qemu=(-accel tcg "${clock[@]}" -machine virt -cpu neoverse-n1) # as in the clouds' arm64 nodes
	variables=(EGRESS_GUARD_TEST_SLOW=1 "${variables[@]}")
elif [[ -w /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo; then
	# /dev/kvm can exist on a machine whose processor cannot back it.
	qemu=(-accel kvm -cpu host)
else
	# An old processor: emulated AVX and string instructions are slower than the
	# plain loops that they replace.
	qemu=(-accel tcg "${clock[@]}" -cpu 'Westmere,+rdrand')
	variables=(EGRESS_GUARD_TEST_SLOW=1 "${variables[@]}")
fi
for name in "${!EGRESS_GUARD_@}"; do
	variables=("$name=${!name}" "${variables[@]}")
done

export_dir() {
	qemu+=(-virtfs "local,mount_tag=$1,path=${2//,/,,},security_model=none,multidevs=remap${3:+,$3}")
}
export_dir host / readonly=on
export_dir job "$job"

# Process 1 is this script, which reaps orphans while it waits for COMMAND.
{
	echo 'set -e; PATH=/usr/sbin:/usr/bin:/sbin:/bin'
	echo "mkdir -p /lib/modules; /run/vm/busybox mount --bind ${kernel_dir@Q}/modules /lib/modules"
	((${#modules[@]} == 0)) || echo "modprobe -a ${modules[*]@Q}"
	for i in "${!shares[@]}"; do
		export_dir "share$i" "${shares[i]}"
		echo "/run/vm/busybox mount -t 9p -o trans=virtio,msize=512000,cache=mmap share$i ${shares[i]@Q}"
	done
	((${#copies[@]} == 0)) || echo "cp ${copies[*]@Q} /run/vm/bin/"
	if $systemd; then
		echo "/run/vm/busybox cp -r ${here@Q}/units /run/vm/"
		echo 'SYSTEMD_UNIT_PATH=/run/vm/units SYSTEMD_GENERATOR_PATH=/none exec /lib/systemd/systemd --unit=command.service'
	else
		echo '. /run/vm/job/command'
	fi
} >"$job/main"
{
	echo "cd ${PWD@Q}; ulimit -n 1048576; status=0"
	echo 'exec 3<>/dev/hvc0; stty -opost <&3'
	echo "env -i HOME=/root PATH=/run/vm/bin:${PATH@Q} ${variables[*]@Q} ${*@Q} </dev/null >&3 2>&3 3>&- || status=\$?"
	echo "echo \$status >/run/vm/job/status; exec /run/vm/busybox poweroff -f"
} >"$job/command"
{
	cat "$kernel_dir/boot.cpio"
	echo init | cpio --quiet -o -H newc -R 0:0 -D "$here"
} >"$job/initramfs"

# Hardening and self-tests cost dearly under emulation, and guard nothing here. With just AppArmor
# off, SELinux would take its place, and put netfilter hooks into every network namespace.
cmdline="console=$console quiet panic=-1 oops=panic mitigations=off nokaslr init_on_alloc=0 cryptomgr.notests"
cmdline+=' audit=0 lsm=capability tsc=reliable no_timer_check nowatchdog'

# Output goes through a file, because QEMU drops what a full pipe will not take.
touch "$job/output"
timeout --foreground "$timeout" "$emulator" "${qemu[@]}" -m "$memory" -smp "$cpus" \
	-nodefaults -display none -nic none -no-reboot \
	-kernel "$kernel_dir/vmlinuz" -initrd "$job/initramfs" -append "$cmdline" \
	-serial "file:$job/console" \
	-device virtio-serial-pci -chardev "file,id=output,path=$job/output" -device virtconsole,chardev=output &
qemu_pid=$!
tail -n +1 -f -s 0.1 --pid "$qemu_pid" "$job/output" &
qemu_status=0
wait "$qemu_pid" || qemu_status=$?
qemu_pid=
wait

if [[ ! -s $job/status ]]; then
	echo "the VM ended before the command did; its console:" >&2
	tail -n 60 "$job/console" >&2
	exit $((qemu_status ? qemu_status : 125))
fi
exit "$(<"$job/status")"
