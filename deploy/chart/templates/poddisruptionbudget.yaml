{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "pgpin.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pgpin.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "pgpin.selector" . | nindent 6 }}
{{- end }}
