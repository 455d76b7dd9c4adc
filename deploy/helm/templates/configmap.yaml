{{- if and .Values.existingConfigMap .Values.policies }}
{{- fail "set either policies or existingConfigMap, not both" }}
{{- end }}
{{- if not .Values.existingConfigMap }}
{{- $files := dict }}
{{- range $name, $policy := .Values.policies }}
{{- $file := ternary $name (print $name ".yaml") (regexMatch "\\.(yaml|yml|json)$" $name) }}
{{- if hasKey $files $file }}
{{- fail (printf "two policies would be saved as %s: rename one" $file) }}
{{- end }}
{{- if kindIs "string" $policy }}
{{- $_ := set $files $file $policy }}
{{- else if hasSuffix ".json" $file }}
{{- $_ := set $files $file (toPrettyJson $policy) }}
{{- else }}
{{- $_ := set $files $file (print (toYaml $policy) "\n") }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "egress-guard.metadata" . | nindent 2 }}
{{- with $files }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
