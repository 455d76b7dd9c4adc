#!/usr/bin/env bash
# Fetches the current Debian 12 kernel of a series (6.1 or 6.12) into the cache,
# once, and prints its directory. That holds:
#
#   vmlinuz      the kernel
#   modules/     all of its modules, as /lib/modules would
#   boot.cpio    an initramfs that lacks only /init: busybox, and the modules
#                that mounting the host's root takes
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

case ${1-} in
6.1) meta_package=linux-image-amd64 ;;
6.12) meta_package=linux-image-6.12-amd64 ;;
*)
	echo "no kernel '${1-}': choose 6.1 or 6.12" >&2
	exit 2
	;;
esac

kernels=${EGRESS_GUARD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/egress-guard}/kernels
dir=$kernels/$1

download() {
	local package
	package=$(apt-cache depends "$meta_package" 2>/dev/null | awk '$1 == "Depends:" { print $2; exit }')
	[[ $package == linux-image-$1.* ]] && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package"
}

fetch() {
	echo "fetching Debian's $1 kernel" >&2
	rm -rf "$dir.partial"
	mkdir "$dir.partial"
	cd "$dir.partial"

	# Debian withdraws superseded kernels, so a stale package list can name one that is gone.
	if ! download "$1"; then
		"$as_root" apt-get -qq update
		download "$1" || {
			echo "cannot download $meta_package: this needs Debian 12 on amd64, with bookworm-security" >&2
			exit 1
		}
	fi
	dpkg -x ./*.deb package
	[[ -d package/lib ]] || ln -s usr/lib package/lib
	local release
	release=$(ls package/lib/modules)
	depmod -b package "$release"

	mkdir -p boot/{bin,modules}
	cp /bin/busybox boot/bin/
	modprobe -d package -S "$release" --show-depends -a virtio_pci virtio_console 9pnet_virtio 9p overlay |
		awk '$1 == "insmod" && !seen[$2]++ { print $2 }' >boot.list
	# Numbered, so that a glob lists them in the order in which they load.
	local module n=10
	while read -r module; do
		xz -dcf "$module" >"boot/modules/$n.ko"
		n=$((n + 1))
	done <boot.list
	(cd boot && find . | cpio --quiet -o -H newc -R 0:0) >boot.cpio

	mv "package/boot/vmlinuz-$release" vmlinuz
	mv package/lib/modules modules
	rm -rf ./*.deb package boot boot.list
	mv "$dir.partial" "$dir"
}

as_root=$(realpath "$(dirname "$0")/../../scripts/as-root.sh")
mkdir -p "$kernels"
exec 9>"$dir.lock"
flock 9
[[ -d $dir ]] || fetch "$1" >&2
echo "$dir"
