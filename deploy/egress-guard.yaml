# Generated from deploy/helm by "make manifest". Set the image, and put policies in the ConfigMap.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: egress-guard
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: egress-guard
    app.kubernetes.io/instance: "egress-guard"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: egress-guard
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: egress-guard
    app.kubernetes.io/instance: "egress-guard"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: egress-guard
  labels:
    app.kubernetes.io/name: egress-guard
    app.kubernetes.io/instance: "egress-guard"
rules:
  # To select pods. RBAC cannot limit this to one node, though each agent does.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # To explain refusals in `kubectl describe pod`.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To report gVisor and Kata pods as unguarded.
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: egress-guard
  labels:
    app.kubernetes.io/name: egress-guard
    app.kubernetes.io/instance: "egress-guard"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: egress-guard
subjects:
  - kind: ServiceAccount
    name: egress-guard
    namespace: "kube-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: egress-guard
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: egress-guard
    app.kubernetes.io/instance: "egress-guard"
rules:
  # To tell an uninstall, after which the node is cleaned, from a restart.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [egress-guard]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: egress-guard
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: egress-guard
    app.kubernetes.io/instance: "egress-guard"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: egress-guard
subjects:
  - kind: ServiceAccount
    name: egress-guard
    namespace: "kube-system"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: egress-guard
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: egress-guard
    app.kubernetes.io/instance: "egress-guard"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: egress-guard
      app.kubernetes.io/instance: "egress-guard"
  # The new agent starts beside the old one, and takes its counts over.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: egress-guard
        app.kubernetes.io/instance: "egress-guard"
    spec:
      serviceAccountName: egress-guard
      # The agent enters a pod's network namespace through one of its processes.
      hostPID: true
      # A Service named egress-guard would make variables that read as flags.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      tolerations:
      - operator: Exists
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: agent
          image: "localhost/egress-guard:devel"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --keep-going
            # If a replaced agent exited, the kubelet would start it again.
            - --linger
            - --node-name=$(NODE_NAME)
            - --daemon-set=kube-system/egress-guard
            - --metrics-addr=:9464
            - --max-traces=2000000
            - --drain-timeout=30s
            - --log-level=info
            - --log-format=json
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # These are variables so that commands run by `kubectl exec` have them too.
            - name: EGRESS_GUARD_POLICY_DIR
              value: /etc/egress-guard/policies
            - name: EGRESS_GUARD_CGROUP_ROOT
              value: /host/cgroup
            - name: EGRESS_GUARD_BPFFS
              value: "/sys/fs/bpf"
            # An older image ignores this, but would not start with the flag.
            - name: EGRESS_GUARD_MOUNT_BPFFS
              value: "true"
          ports:
            - name: metrics
              containerPort: 9464
          # The pod has a network of its own, so no other agent can answer for it.
          startupProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            limits:
              memory: 744Mi
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: state
              mountPath: /run/egress-guard
            - name: cgroup
              mountPath: /host/cgroup
            # At the node's own path, so that `egress-guard uninstall` there finds the pins.
            - name: bpffs
              mountPath: "/sys/fs/bpf"
              # A bpffs that the agent mounts must reach the node, to outlive this container.
              mountPropagation: Bidirectional
            - name: policies
              mountPath: /etc/egress-guard/policies
              readOnly: true
      volumes:
        - name: state
          hostPath:
            path: "/run/egress-guard"
            type: DirectoryOrCreate
        - name: cgroup
          hostPath:
            path: "/sys/fs/cgroup"
            type: Directory
        - name: bpffs
          hostPath:
            path: "/sys/fs/bpf"
            type: Directory
        - name: policies
          configMap:
            name: "egress-guard"
