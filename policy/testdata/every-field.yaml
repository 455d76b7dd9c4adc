key: checkout
cgroup:
  - /functions/checkout
  - /system.slice/fn\x2d*.service
priority: -5
mode: observe
traces: received
onAgentDown: deny
skip:
  ports: [4317]
  cidrs: [192.0.2.1, 10.1.2.3/16]
only:
  ports: [443, 80]
  cidrs: [10.0.0.0/8, "fd00::/8"]
tls:
  inspect: [api.example.com, "*.fn.example.com", 10.0.0.7]
rules:
  - matches: '^https://api\.example\.com/' # a paid API
    ttl: 5m
    counter: api
    budget:
      local: 0
      global: unlimited
      total: 1000
      lifetime: 100
  - matches: ".*"
    ttl: 1.5
    budget:
      local: 20
      global: 50
arrivals: ignore
