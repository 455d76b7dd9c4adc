# yaml-language-server: $schema=../policy/policy.schema.json
# Counts each request to these HTTPS hosts. The agent needs --ca-dir, and the
# function must trust that CA: see docs/https.md.
key: billing
cgroup: /functions/billing
tls:
  inspect: ["*.functions.example.com"]
rules:
  - matches: '^https://[^/]+\.functions\.example\.com/'
    ttl: 60
    budget: {local: 20, global: 50}
