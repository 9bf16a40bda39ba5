{{- if not (or .Values.database.url .Values.database.existingSecret .Values.config) }}
{{- fail "pgpin has no server: set database.url, database.existingSecret or config" }}
{{- end }}
{{- if and .Values.database.url .Values.database.existingSecret }}
{{- fail "set either database.url or database.existingSecret, not both" }}
{{- end }}
{{- if or .Values.database.url .Values.config }}
# A Secret, since both the URL and the configuration may hold passwords.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "pgpin.name" . }}-config
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pgpin.labels" . | nindent 4 }}
data:
  {{- with .Values.database.url }}
  url: {{ b64enc . | quote }}
  {{- end }}
  {{- with .Values.config }}
  pgpin.toml: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
