{{- if .Values.ingress.enabled }}
{{- $config := include "customs.config" . | fromYaml }}
{{- if $config.tls }}{{ fail "the ingress ends TLS and speaks HTTP to the gateway, so remove config.tls" }}{{ end }}
{{- $host := (urlParse $config.public_url).hostname }}
{{- $consoleHost := (($config.console).url | default "" | urlParse).hostname }}
{{- if not $host }}{{ fail "with an ingress, config.public_url must be a plain URL, such as https://mcp.example.com" }}{{ end }}
{{- if eq $host $consoleHost }}{{ fail "config.console.url needs a host of its own" }}{{ end }}

{{- /* Streams pass as they come and may idle for an hour. The gateway has its own limit on a body's size. */}}
{{- $nginx := dict "proxy-buffering" "off" "proxy-request-buffering" "off" "proxy-body-size" "0" }}
{{- $_ := merge $nginx (dict "proxy-read-timeout" "3600" "proxy-send-timeout" "3600") }}
{{- with get (dict "token" "$http_authorization" "address" "$binary_remote_addr") .Values.gateway.affinity }}
  {{- $_ := set $nginx "upstream-hash-by" . }}
{{- end }}
{{- $annotations := dict }}
{{- range $name, $value := $nginx }}
  {{- $_ := set $annotations (print "nginx.ingress.kubernetes.io/" $name) $value }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "customs.labels" . | nindent 4 }}
  annotations: {{- mergeOverwrite $annotations .Values.ingress.annotations | toYaml | nindent 4 }}
spec:
  ingressClassName: {{ .Values.ingress.className }}
  tls:
    - hosts: {{ list $host $consoleHost | compact | toJson }}
      secretName: {{ .Values.ingress.tlsSecret | quote }}
  rules:
    - host: {{ $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: {{ .Release.Name }}-gateway, port: {name: mcp}}}
    {{- with $consoleHost }}
    - host: {{ . }}
      http:
        paths:
          - path: /metrics  # it needs no sign-in, so it goes to the gateway, which refuses this host
            pathType: Prefix
            backend: {service: {name: {{ $.Release.Name }}-gateway, port: {name: mcp}}}
          - path: /
            pathType: Prefix
            backend: {service: {name: {{ $.Release.Name }}-console, port: {name: console}}}
    {{- end }}
{{- end }}
