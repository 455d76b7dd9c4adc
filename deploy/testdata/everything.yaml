# Values that turn on every part of the chart.
policies:
  object: &policy
    pods: {namespace: shop}
    rules: [{matches: '\.example/{{x}}', ttl: 60, budget: {local: 20, global: 10000000}}]
  object.json: *policy
  text.yml: |
    pods: {namespace: shop}
    rules: [{matches: '\.example/{{x}}', ttl: 60, budget: {local: 20, global: 10000000}}]
  # Helm folds this pattern over two lines.
  long:
    pods: {namespace: other}
    rules: [{matches: '^http://api\.example/(orders|customers|invoices|shipments|returns|refunds)/[^ ]+/[^ ?]+$', ttl: 60, budget: {local: 1, global: 1}}]
imagePullSecrets: [{name: registry}]
tls: {caSecret: guard-ca, upstreamCAConfigMap: private-roots}
store: {url: "rediss://valkey:6379", secret: valkey, caKey: ca.crt, prefix: "staging:"}
startupTaint: example.com/unguarded
maxTraces: 10485760
drainTimeoutSeconds: 120
extraArgs: [--store-timeout=1s]
podMonitor: {enabled: true, labels: {release: prometheus}}
podAnnotations: {team: platform}
podLabels: {team: platform}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: Exists}]}]
