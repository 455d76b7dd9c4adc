# yaml-language-server: $schema=../policy/policy.schema.json
# Counts each request to these HTTPS hosts. The agent needs --ca-dir, and the
# function must trust that CA: see docs/https.md.
key: billing
cgroup: /functions/billing
traces: received # a trace id that the function made up counts as untraced
tls:
  inspect: ["*.functions.example.com"]
rules:
  # Only calls between functions count. Third parties are left alone.
  - matches: '^https?://[^/]+\.functions\.example\.com[:/]'
    ttl: 60 # seconds in a window
    budget: # "egress-guard status" shows how near real traffic comes
      local: 100 # calls of one trace in a window
      lifetime: 100 # calls of one trace in all, so waiting does not restart a loop
      global: 600 # untraced calls of one function in a window
      concurrent: 120 # calls of one function that wait for an answer at once
