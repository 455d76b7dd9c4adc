#!/usr/bin/env bash
# Runs every property test on the given number of cases, from a fresh seed. Plain
# go test runs them from a fixed one, so that it gives the same result each time.
set -euo pipefail
cd "$(dirname "$0")/.."

checks=${1:?usage: properties.sh CASES}
files=$(grep -rl --include='*_test.go' --exclude-dir=tests 'rapid\.Check(' . | sort)

while read -r file; do
	package=$(dirname "$file")
	# These are the tests of the file that call rapid.Check. If only a helper
	# does, it may be called from any test of the package.
	tests=$(awk -F '[ (]' '/^func / { name = $2 } /rapid\.Check\(/ { print name ~ /^Test/ ? name : ".*" }' "$file" | paste -sd '|')
	echo "=== $package $tests"
	go test "$package" -count=1 -run "^($tests)\$" -rapid.seed=0 -rapid.checks="$checks"
done <<<"$files"
