# yaml-language-server: $schema=../policy/policy.schema.json
# Tight budgets for every host, third parties included. Choose such numbers from
# the peaks that "egress-guard status" shows.
key: webhooks
cgroup: /functions/webhooks
onAgentDown: deny
traces: received
rules:
  # Storage has a counter of its own, so that it spends nothing of the others.
  - matches: '^http://storage\.internal/'
    ttl: 60
    counter: storage
    budget: {local: unlimited, global: unlimited}
  - matches: ".*"
    ttl: 60
    budget:
      local: 20
      lifetime: 100
      global: 50
      concurrent: 20
      total: 2000 # all calls of the function in a window, traced or not
