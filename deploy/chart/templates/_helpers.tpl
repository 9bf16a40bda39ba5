{{/* Short enough for "-peers" to fit in a Service's name. */}}
{{- define "pgpin.name" -}}
{{- contains "pgpin" .Release.Name | ternary .Release.Name (printf "%s-pgpin" .Release.Name) | trunc 57 | trimSuffix "-" -}}
{{- end -}}

{{- define "pgpin.selector" -}}
app.kubernetes.io/name: pgpin
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "pgpin.labels" -}}
{{ include "pgpin.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/*
The settings of one map as a YAML map from variables to their text. `log.format: json` and `log: {format: json}` are
the same setting, as `helm --set` writes the second form. The second form wins, since the defaults use the first.
*/}}
{{- define "pgpin.variables" -}}
{{- $variables := dict -}}
{{- $nested := dict -}}
{{- range $key, $value := .settings -}}
  {{- $name := printf "%s_%s" $.prefix ($key | replace "." "_" | upper) -}}
  {{- if kindIs "map" $value -}}
    {{- $nested = include "pgpin.variables" (dict "prefix" $name "settings" $value) | fromYaml | mergeOverwrite $nested -}}
  {{- else if kindIs "slice" $value -}}
    {{- $_ := join "," $value | set $variables $name -}}
  {{- else if kindIs "string" $value -}}
    {{- $_ := set $variables $name $value -}}
  {{- else if not (kindIs "invalid" $value) -}}
    {{- /* As JSON, a large number is written without an exponent. */ -}}
    {{- $_ := toJson $value | set $variables $name -}}
  {{- end -}}
{{- end -}}
{{- mergeOverwrite $variables $nested | toYaml -}}
{{- end -}}

{{/* The container's PGPIN_ variables: the user's settings, and those that the chart's other objects depend on. */}}
{{- define "pgpin.env" -}}
{{- $given := include "pgpin.variables" (dict "prefix" "PGPIN" "settings" .Values.settings) | fromYaml -}}
{{- $own := dict "listen" "*:6432" "drain" (printf "%ds" (int .Values.drainSeconds)) -}}
{{- $_ := printf "%s-peers:6432" (include "pgpin.name" .) | set $own "peers" -}}
{{- if .Values.tls.existingSecret -}}
  {{- $own = merge $own (dict "tls_cert" "/etc/pgpin/tls/tls.crt" "tls_key" "/etc/pgpin/tls/tls.key") -}}
{{- end -}}
{{- $variables := merge $given (dict "PGPIN_HTTP_LISTEN" "0.0.0.0:9930") -}}
{{- range $key, $value := $own -}}
  {{- $name := printf "PGPIN_%s" (upper $key) -}}
  {{- if hasKey $variables $name -}}
    {{- fail (printf "settings.%s is set by the chart: see drainSeconds, service and tls in values.yaml" $key) -}}
  {{- end -}}
  {{- $_ := set $variables $name $value -}}
{{- end -}}
{{- range $name, $value := $variables }}
- name: {{ $name }}
  {{- /* Kubernetes would expand $(NAME), and take $$ for $. */}}
  value: {{ $value | replace "$" "$$" | quote }}
{{- end }}
{{- end -}}
