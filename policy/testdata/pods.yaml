pods:
  namespace: team-*
  labels:
    tier: function
    version: 1.10
    guarded: true
  containers: [worker, app]
  keyLabel: app.kubernetes.io/name
rules:
  - matches: ".*"
    ttl: 60
    budget: {local: 20, global: 50}
