# pgpin as a service of its own, at pgpin:6432. Needs Kubernetes 1.30 or later, and:
#   kubectl create secret generic pgpin --from-literal=password=...
apiVersion: v1
kind: ConfigMap
metadata:
  name: pgpin
data:
  pgpin.toml: |
    listen = ["*:6432"]
    http_listen = "0.0.0.0:9930"
    admins = ["app"]
    threads = 1
    drain = "30s"
    # A cancel may reach any pod. It is forwarded to all that this name stands for.
    peers = ["pgpin-peers:6432"]

    [databases.app]
    url = "postgres://postgres:5432/app"
    # For each pod. Check the sum, a surge pod included, with `pgpin doctor --instances 3`.
    pool_size = 20

    [users.app]
    password_file = "/etc/pgpin/password"

    [log]
    format = "json"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pgpin
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: pgpin
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pgpin
    spec:
      # The preStop sleep, the drain, and time to close the backends.
      terminationGracePeriodSeconds: 50
      automountServiceAccountToken: false
      containers:
        - name: pgpin
          image: pgpin:0.1.0
          args: [/etc/pgpin/pgpin.toml]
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
            # SIGTERM closes the port. Until the Service has dropped this pod, new clients still come here.
            preStop:
              sleep: { seconds: 5 }
          resources:
            requests: { cpu: 250m, memory: 64Mi }
            limits: { memory: 512Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: config, mountPath: /etc/pgpin, readOnly: true }
      volumes:
        - name: config
          projected:
            sources:
              - configMap: { name: pgpin }
              - secret: { name: pgpin }
---
apiVersion: v1
kind: Service
metadata:
  name: pgpin
spec:
  selector:
    app.kubernetes.io/name: pgpin
  ports:
    - { name: postgres, port: 6432, targetPort: postgres }
---
# Also where Prometheus finds each pod.
apiVersion: v1
kind: Service
metadata:
  name: pgpin-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: pgpin
  ports:
    - { name: postgres, port: 6432, targetPort: postgres }
    - { name: http, port: 9930, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pgpin
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: pgpin
