# Values for the chart. No window ends during the test.
policies:
  standard:
    pods: {namespace: "*", labels: {guard: standard}}
    rules: &rules
      - {matches: "^https:", ttl: 1h, budget: {local: 6, global: 100}}
      - {matches: "^http:", ttl: 1h, budget: {local: 10, global: 5}}
  strict:
    pods: {namespace: shop, labels: {guard: strict}}
    onAgentDown: deny
    rules: *rules
  whole:
    pods: {namespace: shop, labels: {guard: whole}}
    rules: [{matches: ".*", ttl: 1h, budget: {local: 1, global: 1}}]
  partly:
    pods: {namespace: shop, labels: {guard: partly}, containers: [setup, main]}
    rules: &nothing [{matches: ".*", ttl: 1h, budget: {local: 0, global: 0}}]
  # This would cut the agent's successor off from the API server, if it applied to agents.
  system:
    pods: {labels: {app.kubernetes.io/name: egress-guard}}
    onAgentDown: deny
    rules: *nothing
