#!/usr/bin/env bash
# Usage: install.sh BINARY DIRECTORY [PREFIX]
#
# Puts the binary, its completions, its systemd unit and its manual under DIRECTORY.
# PREFIX is where that directory is when the unit runs, if that is elsewhere.
set -euo pipefail

binary=$1 dir=$2 prefix=${3:-$2}
repository=$(dirname "$0")/..

put() {
	install -D -m 644 /dev/stdin "$dir/$1"
}

install -D -m 755 "$binary" "$dir/bin/egress-guard"
"$binary" completion bash | put share/bash-completion/completions/egress-guard
"$binary" completion zsh | put share/zsh/site-functions/_egress-guard
"$binary" completion fish | put share/fish/vendor_completions.d/egress-guard.fish
unit=$(<"$repository/deploy/systemd/egress-guard.service")
printf '%s\n' "${unit//\/usr\/local/"$prefix"}" | put lib/systemd/system/egress-guard.service

# The manual and the files that it links to keep their paths, so that the links work.
for file in "$repository"/{README.md,CHANGELOG.md,LICENSE,docs/*,examples/*,policy/policy.schema.json} \
	"$repository"/deploy/{egress-guard.yaml,helm/values.yaml,monitoring/alerts.yaml,monitoring/dashboard.json}; do
	put "share/doc/egress-guard/${file#"$repository"/}" <"$file"
done
