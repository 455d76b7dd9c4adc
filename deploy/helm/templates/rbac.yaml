{{- $name := include "egress-guard.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "egress-guard.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "egress-guard.labels" . | nindent 4 }}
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
  {{- if .Values.startupTaint }}
  # To remove the start-up taint. The ValidatingAdmissionPolicy allows no other patch.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "egress-guard.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "egress-guard.metadata" . | nindent 2 }}
rules:
  # To tell an uninstall, after which the node is cleaned, from a restart.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ $name }}]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "egress-guard.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}
