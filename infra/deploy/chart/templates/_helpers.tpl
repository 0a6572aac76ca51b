{{/* The labels of everything in the release. They are also its selector, so none may change in an upgrade. */}}
{{- define "customs.labels" -}}
app.kubernetes.io/name: customs
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The part whose admin port serves the console. */}}
{{- define "customs.consolePart" -}}
{{ ternary "gateway" "console" .Values.standalone }}
{{- end }}

{{/* The command of each part that runs. */}}
{{- define "customs.parts" -}}
{{- if .Values.standalone }}
gateway: [customs, up]
{{- else }}
gateway: [customs, gateway]
processors: [customs, processors, --health-listen, "0.0.0.0:8081"]
console: [customs, console]
{{- end }}
{{- end }}

{{/*
customs.yaml: the user's text, with the addresses and folders that the pods have. It is parsed only to be
checked, since Helm would sort its keys, and their order decides between equally specific globs.
*/}}
{{- define "customs.config" -}}
{{- $text := required "config is required: use --set-file config=customs.yaml" .Values.config }}
{{- $text = $text | trimPrefix "\ufeff" | replace "\r\n" "\n" }}
{{- $text = regexReplaceAll `(?m)^["']?(listen|admin_listen|data_dir|keys_dir)["']? *:.*$` $text "" }}
{{- $text = print $text "\nlisten: 0.0.0.0:8080\nadmin_listen: 0.0.0.0:8081\n" }}
{{- $text = print $text "data_dir: /var/lib/customs/data\nkeys_dir: /run/secrets/keys\n" }}
{{- $config := fromYaml $text }}
{{- if not $config.keys_dir }}
  {{- fail (print "config must be YAML with each top-level key at the start of a line. " ($config.Error | default "")) }}
{{- end }}
{{- if not $config.public_url }}
  {{- fail "config.public_url is required: it is how callers reach the gateway" }}
{{- end }}
{{- range ternary list (list "kafka" "clickhouse" "state") .Values.standalone }}
  {{- if not (get $config .) }}
    {{- fail (printf "config.%s is required, unless standalone is true" .) }}
  {{- end }}
{{- end }}
{{- $text }}
{{- end }}
