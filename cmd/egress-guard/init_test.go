package main

import "testing"

func TestInit(t *testing.T) {
	wantCommand(t, true, "init --cgroup /a --cgroup /b --host a,b:81 --key k", "key: k cgroup: [/a, /b] traces: received", "'^https?://(a[:/]|b:81/)'")
	wantCommand(t, true, "init --namespace shop --label a=b --host a --observe", "pods: namespace: shop labels: {a: b} mode: observe")
	for line, says := range map[string]string{
		"--host a":                             "say what to guard",
		"--cgroup /a":                          "give --host",
		"--cgroup /a --namespace a --host a":   "not both",
		"--cgroup /a --host a a.yaml":          "add '> FILE'",
		"--cgroup /sys/fs/cgroup/a --host a":   `write "/a"`,
		"--cgroup /a --host https://a/v1":      "with no path",
		"--cgroup /a --host *":                 "is not a host",
		"--cgroup /a --host a:65536":           "no valid port",
		"--label app --host a":                 "write NAME=VALUE",
		"--label app=a --label app=b --host a": "two values",
		"--namespace Shop --host a":            "lower-case",
	} {
		wantCommand(t, false, "init "+line, says)
	}
}
