apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "customs.labels" . | nindent 4 }}
data: {{- merge (dict "customs.yaml" (include "customs.config" .)) .Values.files | toYaml | nindent 2 }}
