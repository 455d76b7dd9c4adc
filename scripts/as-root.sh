#!/usr/bin/env bash
# Runs a command as root, through sudo only when not root already. PATH and the
# tests' own variables go along, since sudo would drop them.
set -euo pipefail

if ((EUID == 0)); then
	exec "$@"
fi
if ! command -v sudo >/dev/null; then
	echo "${1##*/} needs root, and sudo is missing: run make as root" >&2
	exit 1
fi

kept=("PATH=$PATH" PYTHONDONTWRITEBYTECODE=1)
for name in "${!EGRESS_GUARD_TEST_@}" ${EGRESS_GUARD_CACHE:+EGRESS_GUARD_CACHE}; do
	kept+=("$name=${!name}")
done
exec sudo env "${kept[@]}" "$@"
