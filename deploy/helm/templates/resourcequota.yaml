{{- if and (ne .Release.Namespace "kube-system") (hasPrefix "system-" (.Values.priorityClassName | default "")) }}
# GKE admits a pod of a system priority class only where a quota covers that class.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "egress-guard.metadata" . | nindent 2 }}
spec:
  hard:
    # It counts the namespace's other pods of the class too, and must never stop one.
    pods: 1G
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [{{ quote .Values.priorityClassName }}]
{{- end }}
