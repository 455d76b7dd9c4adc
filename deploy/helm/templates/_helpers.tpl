{{- define "egress-guard.name" -}}
{{- if contains .Chart.Name .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
{{ printf "%s-%s" .Release.Name .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end -}}
{{- end }}

{{- define "egress-guard.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "egress-guard.metadata" -}}
name: {{ include "egress-guard.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "egress-guard.labels" . | nindent 2 }}
{{- end }}

{{/* Room for connections and kernel maps, and for a full table with the collector's slack. */}}
{{- define "egress-guard.resources" -}}
{{- $mebibytes := add 256 (div (mul (int64 .Values.maxTraces) 256) 1048576) -}}
{{- $default := dict "limits" (dict "memory" (printf "%dMi" $mebibytes)) -}}
{{ mergeOverwrite $default (deepCopy (.Values.resources | default dict)) | toYaml }}
{{- end }}
