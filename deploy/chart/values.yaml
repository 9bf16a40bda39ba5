# No image is published. Build one as docs/install.md says, and push it to a registry that the cluster can reach.
image:
  repository: pgpin
  # The chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Each pod has its own pools. Check their sum, with one more pod for a rollout, with `pgpin doctor --instances 3`.
replicas: 2

# The server's URL, which the pods get as DATABASE_URL. Give `url`, which the chart keeps in a Secret, or name a Secret
# of your own. With a user and a password in the URL, clients log in as that user.
database:
  url: ""
  existingSecret: ""
  existingSecretKey: url

# The text of a pgpin.toml, for several databases or users. It takes the place of the URL, which it can still use as
# `url_env = "DATABASE_URL"`.
config: ""

# Top-level and dotted settings, such as `pool_size: 40` or `timeouts.lease: 20s`. They win over `config`.
# The chart itself sets `listen`, `peers` and `drain`, and `http_listen` unless it is set here.
settings:
  threads: 1
  log.format: json

# Secrets of your own whose keys become files beside pgpin.toml, for `password_file`, `sslrootcert` and the like.
secretFiles: []

tls:
  # A Secret of type kubernetes.io/tls. Set `tls.mode: require` in `settings` to refuse clients without TLS.
  existingSecret: ""

# How long lock holders may stay when a pod stops. The pod's grace period follows from it.
drainSeconds: 30

service:
  type: ClusterIP
  port: 6432
  annotations: {}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs the Prometheus Operator. The job is named pgpin, as deploy/alerts.yml expects.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

resources:
  requests: { cpu: 250m, memory: 64Mi }
  limits: { memory: 512Mi }

# Further variables, in the form that a container takes, for `password_env` and the like.
env: []
serviceAccountName: ""
priorityClassName: ""
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
