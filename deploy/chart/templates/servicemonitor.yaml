{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "pgpin.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "pgpin.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "pgpin.selector" . | nindent 6 }}
      app.kubernetes.io/component: peers
  endpoints:
    - { port: http, path: /metrics, interval: {{ .Values.serviceMonitor.interval | quote }} }
{{- end }}
