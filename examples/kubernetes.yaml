# yaml-language-server: $schema=../policy/policy.schema.json
# Each workload with this label is a function, named namespace/<its app label>.
pods:
  namespace: shop
  labels: {tier: function}
  keyLabel: app
traces: received # a trace id that the function made up counts as untraced
rules:
  # Only calls between functions count. Third parties are left alone.
  - matches: '^https?://[^/]+\.shop\.svc\.cluster\.local[:/]'
    ttl: 60 # seconds in a window
    budget: # "egress-guard status" shows how near real traffic comes
      local: 100 # calls of one trace in a window
      lifetime: 100 # calls of one trace in all, so waiting does not restart a loop
      global: 600 # untraced calls of one function in a window
      concurrent: 120 # calls of one function that wait for an answer at once
