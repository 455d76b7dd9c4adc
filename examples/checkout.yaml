# yaml-language-server: $schema=../policy/policy.schema.json
# One function, one rule. Start here.
key: checkout
cgroup: /functions/checkout
rules:
  - matches: ".*"
    ttl: 60
    budget:
      local: 20 # requests per trace per minute
      global: 50 # untraced requests per minute
