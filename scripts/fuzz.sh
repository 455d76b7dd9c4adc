#!/usr/bin/env bash
# Runs every fuzz target in turn, each for the given time (such as 30s or 10m).
# go test itself takes only one target at a time.
set -euo pipefail
cd "$(dirname "$0")/.."

fuzztime=${1:?usage: fuzz.sh DURATION}
targets=$(grep -rEo --include='*_test.go' '^func Fuzz\w*' . | sort)

while IFS=: read -r file declaration; do
	package=$(dirname "$file")
	target=${declaration#func }
	echo "=== $package $target"
	go test "$package" -run '^$' -fuzz "^$target\$" -fuzztime "$fuzztime"
done <<<"$targets"
