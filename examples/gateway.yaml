# yaml-language-server: $schema=../policy/policy.schema.json
# Guards the gateway, and through it the functions behind it, wherever they run.
# It must pass requests on in plain HTTP. Those of users count too, so try this
# with "mode: observe" first.
key: gateway
cgroup: /system.slice/nginx.service
traces: received
rules:
  - matches: '^http://[^/]+/functions/v1/(?P<function>[^/?]+)'
    ttl: 60
    per: {group: function} # each function that is called has its own global and concurrent
    budget:
      local: 100
      lifetime: 100
      global: 600 # untraced requests to one function in a window
      concurrent: 120
