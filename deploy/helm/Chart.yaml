apiVersion: v2
name: egress-guard
description: Stops runaway call loops between pods, with a budget per W3C trace
type: application
# make dist replaces both versions with that of the release.
version: 0.0.0
appVersion: devel
# A DaemonSet's maxSurge is stable from 1.25.
kubeVersion: ">=1.25.0-0"
