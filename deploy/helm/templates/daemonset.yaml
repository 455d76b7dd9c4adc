{{- $name := include "egress-guard.name" . }}
{{- $store := .Values.store }}
{{- if regexMatch "^rediss?://.*:.*@|[?&]password=" $store.url }}
{{- fail "store.url holds a password, which every reader of pods would see: put it in store.secret" }}
{{- end }}
{{- range $label, $_ := include "egress-guard.labels" . | fromYaml }}
{{- if hasKey ($.Values.podLabels | default dict) $label }}
{{- fail (printf "podLabels sets %s, by which the DaemonSet finds its pods: remove it" $label) }}
{{- end }}
{{- end }}
{{- if and $store.secret (not $store.url) }}
{{- fail "store.secret is set, but store.url is not" }}
{{- end }}
{{- if and $store.caKey (not $store.secret) }}
{{- fail "store.caKey is set, but store.secret is not" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "egress-guard.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "egress-guard.labels" . | nindent 6 }}
  # The new agent starts beside the old one, and takes its counts over.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        {{- include "egress-guard.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      # The agent enters a pod's network namespace through one of its processes.
      hostPID: true
      # A Service named egress-guard would make variables that read as flags.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainTimeoutSeconds 30 }}
      {{- $tolerations := .Values.tolerations | default list }}
      {{- with .Values.startupTaint }}
      {{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}
      {{- end }}
      {{- with $tolerations }}
      {{- dict "tolerations" . | toYaml | nindent 6 }}
      {{- end }}
      {{- range $field := list "priorityClassName" "nodeSelector" "affinity" "imagePullSecrets" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: agent
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --keep-going
            # If a replaced agent exited, the kubelet would start it again.
            - --linger
            - --node-name=$(NODE_NAME)
            - --daemon-set={{ .Release.Namespace }}/{{ $name }}
            - --metrics-addr=:{{ .Values.metrics.port }}
            - --max-traces={{ int64 .Values.maxTraces }}
            - --drain-timeout={{ int64 .Values.drainTimeoutSeconds }}s
            - --log-level={{ .Values.logLevel }}
            - --log-format={{ .Values.logFormat }}
            {{- with .Values.startupTaint }}
            - --startup-taint={{ . }}
            {{- end }}
            {{- if .Values.tls.caSecret }}
            - --ca-dir=/etc/egress-guard/ca
            {{- end }}
            {{- if .Values.tls.upstreamCAConfigMap }}
            - --upstream-ca=/etc/egress-guard/upstream/ca.crt
            {{- end }}
            {{- with $store.url }}
            - {{ print "--store=" . | quote }}
            {{- end }}
            {{- with $store.prefix }}
            - {{ print "--store-prefix=" . | quote }}
            {{- end }}
            {{- if and $store.secret $store.passwordKey }}
            - --store-password-file=/etc/egress-guard/store/{{ $store.passwordKey }}
            {{- end }}
            {{- with $store.caKey }}
            - --store-ca=/etc/egress-guard/store/{{ . }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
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
              value: {{ quote .Values.host.bpffs }}
            {{- if .Values.host.mountBPFFS }}
            # An older image ignores this, but would not start with the flag.
            - name: EGRESS_GUARD_MOUNT_BPFFS
              value: "true"
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ .Values.metrics.port }}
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
            {{- include "egress-guard.resources" . | nindent 12 }}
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
              mountPath: {{ quote .Values.host.bpffs }}
              {{- if .Values.host.mountBPFFS }}
              # A bpffs that the agent mounts must reach the node, to outlive this container.
              mountPropagation: Bidirectional
              {{- end }}
            - name: policies
              mountPath: /etc/egress-guard/policies
              readOnly: true
            {{- if .Values.tls.caSecret }}
            - name: ca
              mountPath: /etc/egress-guard/ca
              readOnly: true
            {{- end }}
            {{- if .Values.tls.upstreamCAConfigMap }}
            - name: upstream
              mountPath: /etc/egress-guard/upstream
              readOnly: true
            {{- end }}
            {{- if $store.secret }}
            - name: store
              mountPath: /etc/egress-guard/store
              readOnly: true
            {{- end }}
      volumes:
        - name: state
          hostPath:
            path: {{ quote .Values.host.stateDir }}
            type: DirectoryOrCreate
        - name: cgroup
          hostPath:
            path: {{ quote .Values.host.cgroupRoot }}
            type: Directory
        - name: bpffs
          hostPath:
            path: {{ quote .Values.host.bpffs }}
            type: Directory
        - name: policies
          configMap:
            name: {{ .Values.existingConfigMap | default $name | quote }}
        {{- with .Values.tls.caSecret }}
        - name: ca
          secret:
            secretName: {{ quote . }}
            defaultMode: 0400
        {{- end }}
        {{- with .Values.tls.upstreamCAConfigMap }}
        - name: upstream
          configMap:
            name: {{ quote . }}
        {{- end }}
        {{- with $store.secret }}
        - name: store
          secret:
            secretName: {{ quote . }}
            defaultMode: 0400
        {{- end }}
