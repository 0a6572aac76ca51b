{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "customs.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  jobLabel: app.kubernetes.io/name  # the sample alerting rules expect job="customs"
  selector:
    matchLabels: {{- include "customs.labels" . | nindent 6 }}
  endpoints:
    - {port: metrics, path: /metrics}
{{- end }}
