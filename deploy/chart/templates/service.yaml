apiVersion: v1
kind: Service
metadata:
  name: {{ include "pgpin.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pgpin.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "pgpin.selector" . | nindent 4 }}
  ports:
    - { name: postgres, port: {{ .Values.service.port }}, targetPort: postgres }
---
# A cancel may reach any pod, which forwards it to every address of this name. Prometheus finds the pods here too.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "pgpin.name" . }}-peers
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "pgpin.labels" . | nindent 4 }}
    app.kubernetes.io/component: peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "pgpin.selector" . | nindent 4 }}
  ports:
    - { name: postgres, port: 6432, targetPort: postgres }
    - { name: http, port: 9930, targetPort: http }
