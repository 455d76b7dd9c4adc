# The pods cover all three QoS classes. There is no cluster DNS, so the Services have fixed addresses.
# A pod takes half a minute to start under emulation, so one with a "setup" label is in that set-up only.
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: Service, metadata: {namespace: shop, name: ping}, spec: {clusterIP: 10.96.0.11, selector: {app: ping}, ports: [{port: 80, targetPort: 8080}]}}
  - {apiVersion: v1, kind: Service, metadata: {namespace: shop, name: pong}, spec: {clusterIP: 10.96.0.12, selector: {app: pong}, ports: [{port: 80, targetPort: 8080}]}}
  - apiVersion: v1
    kind: Service
    metadata: {namespace: shop, name: free}
    spec:
      clusterIP: 10.96.0.13
      selector: {app: free}
      ports: [{name: http, port: 80, targetPort: 8080}, {name: https, port: 443, targetPort: 8443}]
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {namespace: shop, name: ping}
    spec:
      selector: {matchLabels: {app: ping}}
      template:
        metadata: {labels: {app: ping, guard: standard}}
        spec:
          containers:
            - {name: app, image: &image "localhost/function:devel", args: &serve [serve, ":8080"], resources: {requests: {memory: 16Mi}}}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {namespace: shop, name: pong}
    spec:
      selector: {matchLabels: {app: pong}}
      template:
        metadata: {labels: {app: pong, guard: standard}}
        spec:
          containers:
            - {name: app, image: *image, args: *serve, resources: {limits: {cpu: 500m, memory: 128Mi}}}
  # No policy selects this one. It is also the HTTPS gateway.
  - apiVersion: v1
    kind: Pod
    metadata: {namespace: shop, name: free, labels: {app: free}}
    spec: {containers: [{name: app, image: *image, args: [gateway, ":8080", ":8443"]}]}
  - apiVersion: v1
    kind: Pod
    metadata: {namespace: shop, name: host, labels: {app: host, guard: standard}}
    spec: {hostNetwork: true, containers: [&server {name: app, image: *image, args: *serve}]}
  - apiVersion: v1
    kind: Pod
    metadata: {namespace: shop, name: strict, labels: {app: strict, guard: strict, setup: systemd}}
    spec: {containers: [*server]}
  - apiVersion: v1
    kind: Pod
    metadata: {namespace: other, name: tenant, labels: {app: tenant, guard: standard, setup: cgroupfs}}
    spec:
      initContainers: [{name: istio-proxy, image: *image, restartPolicy: Always, args: [serve, ":8082"]}]
      containers: [*server, {name: sidecar, image: *image, args: [forward, ":8081", "http://localhost:8080"]}]
