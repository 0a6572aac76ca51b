{{- $config := include "customs.config" . | fromYaml }}
{{- range $part, $command := include "customs.parts" . | fromYaml }}
{{- $settings := get $.Values $part }}
{{- $labels := printf "%s\napp.kubernetes.io/component: %s" (include "customs.labels" $) $part }}
{{- $replicas := ternary 1 $settings.replicas (eq $part (include "customs.consolePart" $)) | int }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $.Release.Name }}-{{ $part }}
  labels: {{- $labels | nindent 4 }}
spec:
  serviceName: {{ $.Release.Name }}-admin
  replicas: {{ $replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        {{- /* Only these keys replace the pods. Every other one is reloaded in place. */}}
        checksum/restart: {{ pick $config "tls" "workers" "kafka" "clickhouse" "state" | toJson | sha256sum | quote }}
        {{- with $.Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ $.Values.serviceAccountName | quote }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true  # so that the pod's first process reaps what stdio servers leave behind
      {{- /* After the drain, the processors store what is waiting. */}}
      terminationGracePeriodSeconds: {{ add $.Values.gateway.stopDelaySeconds (dig "drain_seconds" 20 ($config.limits | default dict) | ceil) 40 }}
      imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
      nodeSelector: {{ toJson $.Values.nodeSelector }}
      tolerations: {{ toJson $.Values.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        fsGroupChangePolicy: OnRootMismatch  # otherwise each start would open private files to the group
        {{- with $.Values.user }}
        runAsUser: {{ int . }}
        runAsGroup: {{ int . }}
        fsGroup: {{ int . }}
        {{- end }}
      containers:
        - name: customs
          image: "{{ required "image.repository is required" $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.Version }}"
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: {{ toJson $command }}
          env: {{ toJson $.Values.env }}
          resources: {{ toJson $settings.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          ports:
            - {name: admin, containerPort: 8081}
            {{- if eq $part "gateway" }}
            - {name: mcp, containerPort: 8080}
          lifecycle:
            preStop:
              sleep: {seconds: {{ $settings.stopDelaySeconds }}}
            {{- end }}
          {{- /* The processors' /healthz fails while the store is away, and a restart would not help. */}}
          {{- $isProcessors := eq $part "processors" }}
          {{- $alive := ternary "tcpSocket: {port: admin}" "httpGet: {port: admin, path: /healthz}" $isProcessors }}
          startupProbe:
            {{ $alive }}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            {{ $alive }}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {port: admin, path: {{ ternary "/healthz" "/readyz" $isProcessors }}}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/customs, readOnly: true}
            - {name: keys, mountPath: /run/secrets/keys, readOnly: true}
            {{- if $.Values.passwordsSecret }}
            - {name: passwords, mountPath: /run/secrets/customs, readOnly: true}
            {{- end }}
            - {name: data, mountPath: /var/lib/customs/data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ $.Release.Name }}}
        - name: keys
          secret:
            secretName: {{ $.Values.keysSecret }}
            defaultMode: 0440
            {{- if and (eq $part "gateway") (not $.Values.standalone) }}
            items:  # it can neither sign the record nor sign anyone in to the console
              {{- range list "seal" "control" "fingerprint" "upstream" "development" }}
              - {key: {{ . }}.json, path: {{ . }}.json}
              {{- end }}
            {{- end }}
        {{- with $.Values.passwordsSecret }}
        - name: passwords
          secret: {secretName: {{ . }}, defaultMode: 0440}
        {{- end }}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $.Values.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ $settings.storage }}}
{{- if gt $replicas 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $part }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
{{- end }}
