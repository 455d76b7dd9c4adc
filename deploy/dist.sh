#!/usr/bin/env bash
# Usage: dist.sh VERSION CHART_VERSION ARCH...
#
# Packs the binaries that make has built into dist/. An archive unpacks into
# /usr/local, as make install would fill it.
set -euo pipefail
cd "$(dirname "$0")/.."

version=$1 chart_version=$2
shift 2
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# This machine's binary writes the completions, which are the same for all.
deploy/install.sh bin/egress-guard "$stage" /usr/local

mkdir -p dist
files=()
for arch; do
	files+=("egress-guard-$version-linux-$arch.tar.gz")
	install -m 755 "bin/linux-$arch/egress-guard" "$stage/bin/"
	# Files only: an entry for a directory would change the mode of one that exists.
	find "$stage" -type f -printf '%P\n' | sort |
		tar --create --gzip --file "dist/${files[-1]}" --directory "$stage" --files-from - \
			--owner 0 --group 0 --numeric-owner --mtime "@${SOURCE_DATE_EPOCH:-$(date +%s)}"
done
helm package deploy/helm --version "$chart_version" --app-version "$version" --destination dist >/dev/null
files+=("egress-guard-$chart_version.tgz")

cd dist
sha256sum "${files[@]}" | tee SHA256SUMS
