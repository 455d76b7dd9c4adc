# The pods cover all three QoS classes. There is no cluster DNS, so the Services have fixed addresses.
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: Service, metadata: {namespace: shop, name: ping}, spec: {clusterIP: 10.96.0.11, selector: {app: ping}, ports: [{port: 80, targetPort: 8080}]}}
  - {apiVersion: v1, kind: Service, metadata: {namespace: shop, name: pong}, spec: {clusterIP: 10.96.0.12, selector: {app: pong}, ports: [{port: 80, targetPort: 8080}]}}
  - {apiVersion: v1, kind: Service, metadata: {namespace: shop, name: free}, spec: {clusterIP: 10.96.0.13, selector: {app: free}, ports: [{port: 80, targetPort: 8080}]}}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {namespace: shop, name: ping}
    spec:
      selector: {matchLabels: {app: ping}}
      template:
        metadata: {labels: {app: ping, guard: standard}}
        spec:
          containers:
            - &server {name: app, image: "localhost/function:test", args: [serve, ":8080"]}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {namespace: shop, name: pong}
    spec:
      selector: {matchLabels: {app: pong}}
      template:
        metadata: {labels: {app: pong, guard: standard}}
        spec:
          containers:
            - {<<: *server, resources: {limits: {cpu: 500m, memory: 128Mi}}}
  - apiVersion: v1
    kind: Pod
    metadata: {namespace: shop, name: free, labels: {app: free}}
    spec: {containers: [*server]}
  - apiVersion: v1
    kind: Pod
    metadata: {namespace: shop, name: host, labels: {app: host, guard: standard}}
    spec: {hostNetwork: true, containers: [*server]}
  - apiVersion: v1
    kind: Pod
    metadata: {namespace: shop, name: meshed, labels: {app: meshed, guard: standard}}
    spec:
      containers:
        - {<<: *server, resources: {requests: {memory: 16Mi}}}
        - {<<: *server, name: sidecar, args: [forward, ":8081", "http://localhost:8080"]}
  - apiVersion: v1
    kind: Pod
    metadata: {namespace: shop, name: strict, labels: {app: strict, guard: strict}}
    spec: {containers: [*server]}
  - apiVersion: v1
    kind: Pod
    metadata: {namespace: other, name: tenant, labels: {app: tenant, guard: standard}}
    spec: {containers: [*server]}
