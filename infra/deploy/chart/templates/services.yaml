apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-gateway
  labels: {{- include "customs.labels" . | nindent 4 }}
spec:
  sessionAffinity: {{ ternary "None" "ClientIP" (eq .Values.gateway.affinity "none") }}
  ports:
    - {name: mcp, port: 8080, targetPort: mcp}
  selector: {{- include "customs.labels" . | nindent 4 }}
    app.kubernetes.io/component: gateway
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-console
  labels: {{- include "customs.labels" . | nindent 4 }}
spec:
  ports:
    - {name: console, port: 8081, targetPort: admin}
  selector: {{- include "customs.labels" . | nindent 4 }}
    app.kubernetes.io/component: {{ include "customs.consolePart" . }}
---
# Names each pod, for its metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-admin
  labels: {{- include "customs.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
    - {name: metrics, port: 8081, targetPort: admin}
  selector: {{- include "customs.labels" . | nindent 4 }}
