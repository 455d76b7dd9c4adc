#!/usr/bin/env bash
# Prints the plain manifest: the chart with its default values.
set -euo pipefail

echo '# Generated from deploy/helm by "make manifest". Set the image, and put policies in the ConfigMap.'
helm template egress-guard "$(dirname "$0")/helm" --namespace kube-system | grep -v -e '^# Source:' -e '^$'
