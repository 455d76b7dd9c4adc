#!/usr/bin/env bash
# Fetches the current Debian 12 kernel of a series (6.1 or 6.12) into the cache,
# once, for amd64 or for the architecture named second. It prints the directory,
# which holds:
#
#   vmlinuz      the kernel
#   modules/     all of its modules, as /lib/modules would
#   boot.cpio    an initramfs that lacks only /init: busybox, and the modules
#                that mounting the host's root takes
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

arch=${2:-amd64}
case ${1-} in
6.1) meta_package=linux-image-$arch ;;
6.12) meta_package=linux-image-6.12-$arch ;;
*)
	echo "no kernel '${1-}': choose 6.1 or 6.12" >&2
	exit 2
	;;
esac

kernels=${EGRESS_GUARD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/egress-guard}/kernels
dir=$kernels/$1
[[ $arch == amd64 ]] || dir+=-$arch

# download uses package lists of its own. The system's lack other architectures,
# and when stale they name kernels that Debian has withdrawn.
download() {
	local package apt=(
		-o "Dir::State::Lists=$PWD/lists" -o Dir::State::Status=/dev/null -o "Dir::Cache=$PWD/lists"
		-o "APT::Architecture=$arch" -o "APT::Architectures=$arch" -o "APT::Sandbox::User=$(id -un)"
	)
	mkdir -p lists/partial
	apt-get "${apt[@]}" -qq update || true # only Debian's own sources matter
	package=$(apt-cache "${apt[@]}" depends "$meta_package" | awk '$1 == "Depends:" && !found++ { print $2 }')
	[[ $package == linux-image-$1.* ]] && apt-get "${apt[@]}" -qq download "$package" busybox-static
}

fetch() {
	echo "fetching Debian's $1 kernel for $arch" >&2
	rm -rf "$dir.partial"
	mkdir "$dir.partial"
	cd "$dir.partial"

	download "$1" || {
		echo "cannot download $meta_package: this needs Debian 12, with bookworm-security" >&2
		exit 1
	}
	dpkg -x linux-image-*.deb package
	[[ -d package/lib ]] || ln -s usr/lib package/lib
	local release
	release=$(ls package/lib/modules)
	depmod -b package "$release"

	mkdir -p boot/{bin,modules}
	dpkg -x busybox-static_*.deb busybox
	cp busybox/bin/busybox boot/bin/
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
	rm -rf ./*.deb lists package busybox boot boot.list
	mv "$dir.partial" "$dir"
}

mkdir -p "$kernels"
exec 9>"$dir.lock"
flock 9
[[ -d $dir ]] || fetch "$1" >&2
echo "$dir"
