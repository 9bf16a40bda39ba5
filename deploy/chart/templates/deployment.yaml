{{- $name := include "pgpin.name" . }}
{{- $files := or .Values.config .Values.secretFiles .Values.tls.existingSecret }}
{{- $preStop := 5 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pgpin.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: {{- include "pgpin.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "pgpin.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        checksum/config: {{ list .Values.database.url .Values.config | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      # The preStop sleep, the drain, and time to close the backends.
      terminationGracePeriodSeconds: {{ add $preStop .Values.drainSeconds 15 }}
      automountServiceAccountToken: false
      # A Service named pgpin would otherwise add variables such as PGPIN_PORT.
      enableServiceLinks: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "pgpin.selector" . | nindent 14 }}
      {{- range $key := list "imagePullSecrets" "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: pgpin
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- if .Values.config }}
          args: [/etc/pgpin/pgpin.toml]
          {{- end }}
          env:
            {{- with .Values.database }}
            {{- if or .url .existingSecret }}
            - name: DATABASE_URL
              valueFrom:
                secretKeyRef:
                  name: {{ .existingSecret | default (printf "%s-config" $name) | quote }}
                  key: {{ empty .existingSecret | ternary "url" .existingSecretKey | quote }}
            {{- end }}
            {{- end }}
            {{- include "pgpin.env" . | trim | nindent 12 }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - { name: postgres, containerPort: 6432 }
            - { name: http, containerPort: 9930 }
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
          # A restart ends every client's locks, so it takes a minute of silence.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # SIGTERM ends all logins. Until the Service has dropped this pod, new clients still come here.
            preStop:
              sleep: { seconds: {{ $preStop }} }
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
      {{- if $files }}
          volumeMounts:
            - { name: config, mountPath: /etc/pgpin, readOnly: true }
      volumes:
        - name: config
          projected:
            sources:
              {{- if .Values.config }}
              - secret:
                  name: {{ $name }}-config
                  items:
                    - { key: pgpin.toml, path: pgpin.toml }
              {{- end }}
              {{- range .Values.secretFiles }}
              - secret: { name: {{ quote . }} }
              {{- end }}
              {{- with .Values.tls.existingSecret }}
              - secret:
                  name: {{ quote . }}
                  items:
                    - { key: tls.crt, path: tls/tls.crt }
                    - { key: tls.key, path: tls/tls.key }
              {{- end }}
      {{- end }}
