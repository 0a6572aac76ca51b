{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $proxies := ternary .ingressController list $.Values.ingress.enabled | default list }}
{{- range $part, $_ := include "customs.parts" $ | fromYaml }}
{{- $policy := $.Values.networkPolicy }}
{{- $admin := $policy.monitoring | default list }}
{{- if eq $part (include "customs.consolePart" $) }}{{ $admin = concat $admin $proxies }}{{ end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $part }}
  labels: {{- include "customs.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "customs.labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $part }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  {{- /* A rule with no peers would admit everyone, so it is left out. */}}
  ingress:
    {{- with and (eq $part "gateway") (concat ($policy.callers | default list) $proxies) }}
    - {ports: [{port: 8080}], from: {{ toJson . }}}
    {{- end }}
    {{- with $admin }}
    - {ports: [{port: 8081}], from: {{ toJson . }}}
    {{- end }}
  {{- with $policy.egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
