# A policy for the systemd service checkout.service. Put it in
# /etc/egress-guard/policies: the agent picks it up at once, and follows the
# service across restarts.
#
# For another service, this prints the cgroup:
#   systemctl show --property ControlGroup --value NAME.service
key: checkout
cgroup: /system.slice/checkout.service
rules:
  - matches: ".*"
    ttl: 60
    budget:
      local: 20 # requests per trace id per window
      global: 600 # untraced requests per window
