# yaml-language-server: $schema=../policy/policy.schema.json
# Each workload with this label is a function, named namespace/<its app label>.
pods:
  namespace: shop
  labels:
    tier: function
  keyLabel: app
rules:
  - matches: ".*"
    ttl: 60
    budget: {local: 20, global: 50}
