# yaml-language-server: $schema=../policy/policy.schema.json
# One process hosts many functions. The runtime adds the header x-function to
# their calls, so that one function's loop spends nothing of the others' budgets.
# The header can be read in plain HTTP, and in HTTPS under tls.inspect.
key: runtime
cgroup: /system.slice/edge-runtime.service
traces: received
rules:
  - matches: '^https?://gateway\.example\.com[:/]'
    ttl: 60
    per: {header: x-function} # or {baggage: KEY}; refusals then name runtime/<the value>
    budget:
      local: 100
      lifetime: 100
      global: 600 # untraced calls of one function in a window
      concurrent: 120
