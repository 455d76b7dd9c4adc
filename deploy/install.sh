#!/usr/bin/env bash
# Usage: install.sh BINARY DIRECTORY [PREFIX]
#
# Puts the binary, its shell completions and its systemd unit under DIRECTORY.
# PREFIX is where that directory is when the unit runs, if that is elsewhere.
set -euo pipefail

binary=$1 dir=$2 prefix=${3:-$2}

put() {
	install -D -m 644 /dev/stdin "$dir/$1"
}

install -D -m 755 "$binary" "$dir/bin/egress-guard"
"$binary" completion bash | put share/bash-completion/completions/egress-guard
"$binary" completion zsh | put share/zsh/site-functions/_egress-guard
"$binary" completion fish | put share/fish/vendor_completions.d/egress-guard.fish
unit=$(<"$(dirname "$0")/systemd/egress-guard.service")
printf '%s\n' "${unit//\/usr\/local/"$prefix"}" | put lib/systemd/system/egress-guard.service
