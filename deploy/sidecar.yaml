# pgpin beside an application, at 127.0.0.1:6432. For a shared service, see the chart. Needs Kubernetes 1.29 or later, and:
#   kubectl create secret generic app-database --from-literal=password=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: app
  template:
    metadata:
      labels:
        app.kubernetes.io/name: app
    spec:
      # The application's own shutdown, then pgpin's drain.
      terminationGracePeriodSeconds: 50
      # An init container that keeps running starts before the application, and gets SIGTERM only after that has exited.
      initContainers:
        - name: pgpin
          image: pgpin:0.2.0
          restartPolicy: Always
          env:
            - { name: DATABASE_URL, value: "postgres://app@postgres:5432/app" }
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: { name: app-database, key: password }
            - { name: PGPIN_LISTEN, value: "127.0.0.1:6432" }
            # The kubelet probes the pod's address, not its loopback.
            - { name: PGPIN_HTTP_LISTEN, value: "0.0.0.0:9930" }
            # For each pod. Check the sum with `pgpin doctor --instances N`.
            - { name: PGPIN_POOL_SIZE, value: "5" }
            - { name: PGPIN_THREADS, value: "1" }
            - { name: PGPIN_DRAIN, value: 10s }
            - { name: PGPIN_LOG_FORMAT, value: json }
          ports:
            - { name: pgpin-http, containerPort: 9930 }
          startupProbe:
            httpGet: { path: /readyz, port: 9930 }
            periodSeconds: 1
            failureThreshold: 30
          # A restart ends every client's locks, so it takes a minute of silence.
          livenessProbe:
            httpGet: { path: /healthz, port: 9930 }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 50m, memory: 32Mi }
            limits: { memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
      containers:
        - name: app
          image: app:1.0.0
          env:
            - { name: DATABASE_URL, value: "postgres://app@127.0.0.1:6432/app" }
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: { name: app-database, key: password }
