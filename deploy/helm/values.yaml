image:
  # Build the image with `make image`, push it, and name your registry here.
  repository: localhost/egress-guard
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Policies by name, each an object or the text of a file. With none, nothing is guarded.
# "egress-guard init --namespace shop --host HOST" writes one such as this:
#
#   policies:
#     shop:
#       pods:
#         namespace: shop
#       traces: received
#       rules:
#         - matches: '^https?://[^/]+\.shop\.svc\.cluster\.local[:/]'
#           ttl: 60
#           budget:
#             local: 100
#             lifetime: 100
#             global: 600
#             concurrent: 120
policies: {}
# A ConfigMap of policy files that you manage, in place of `policies`.
existingConfigMap: ""

tls:
  # A Secret with the files of `egress-guard ca init`, for policies with tls.inspect.
  caSecret: ""
  # A ConfigMap whose ca.crt holds more roots to trust in the servers of inspected hosts.
  upstreamCAConfigMap: ""

# Valkey or Redis, for one budget across all nodes.
store:
  # redis://host:6379 or rediss://host:6379, without the password.
  url: ""
  # A Secret with the password under passwordKey, and the store's CA under caKey.
  secret: ""
  # An empty key is not read.
  passwordKey: password
  caKey: ""
  # What every key begins with; the agent's default if empty.
  prefix: ""

# Traces that one node can count at once.
maxTraces: 2000000
# How long a stopping agent lets relayed connections finish.
drainTimeoutSeconds: 30
logLevel: info
logFormat: json
extraArgs: []

# Without limits.memory, the limit is worked out from maxTraces. There is no CPU
# limit, because a throttled agent delays every guarded request on its node. So does
# one that gets too small a share of a busy node: raise requests.cpu there.
resources:
  requests:
    cpu: 50m
    memory: 64Mi

metrics:
  port: 9464
podMonitor:
  # Needs the Prometheus operator.
  enabled: false
  interval: 30s
  labels: {}

# Paths on the node.
host:
  # Where cgroup v2 is mounted: /sys/fs/cgroup/unified on a hybrid node.
  cgroupRoot: /sys/fs/cgroup
  # Where bpffs is mounted.
  bpffs: /sys/fs/bpf
  # Mount one there if the node has none. Turn this off where the runtime says
  # that the path is not on a shared mount.
  mountBPFFS: true
  stateDir: /run/egress-guard

# The key of a taint that you give new nodes, so that no pod starts there before the
# agent. Each agent takes it off its node once it is ready. Needs Kubernetes 1.30.
startupTaint: ""

priorityClassName: system-node-critical
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
podAnnotations: {}
podLabels: {}
