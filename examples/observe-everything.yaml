# yaml-language-server: $schema=../policy/policy.schema.json
# A default for every cgroup under /functions that has no policy of its own.
cgroup: /functions/*
priority: -1
mode: observe # refuses nothing; remove this line once the budgets fit
traces: received # a trace id that the function made up counts as untraced
rules:
  # Only calls between functions count. Third parties are left alone.
  - matches: '^https?://gateway\.example\.com[:/]'
    ttl: 60 # seconds in a window
    budget: # "egress-guard status" shows how near real traffic comes
      local: 100 # calls of one trace in a window
      lifetime: 100 # calls of one trace in all, so waiting does not restart a loop
      global: 600 # untraced calls of one function in a window
      concurrent: 120 # calls of one function that wait for an answer at once
