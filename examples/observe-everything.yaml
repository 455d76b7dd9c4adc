# yaml-language-server: $schema=../policy/policy.schema.json
# A default for every cgroup under /functions that has no policy of its own. It
# refuses nothing: "egress-guard status" shows the peaks to choose budgets from.
cgroup: /functions/*
priority: -1
mode: observe
rules:
  - matches: ".*"
    ttl: 60
    budget: {local: 20, global: 50}
