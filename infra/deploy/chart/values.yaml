# docs/kubernetes.md is the manual.

image:
  repository: ""  # required: where you pushed the image of infra/deploy/Dockerfile
  tag: ""         # empty: the chart's version
  pullPolicy: IfNotPresent
  pullSecrets: []

# The text of customs.yaml, as `--set-file config=customs.yaml` gives it. The chart sets listen, admin_listen,
# data_dir and keys_dir. A change reloads in place, unless it is to a key that needs a restart.
config: ""
# Files to put beside it, by name, such as a key set or a certificate authority.
files: {}

# The Secret made from `customs keys create`.
keysSecret: customs-keys
# A Secret of passwords. The configuration reads its key NAME as ${file:/run/secrets/customs/NAME}.
passwordsSecret: ""

# One pod that needs no other service, with the `gateway` settings below. Its image needs the embedded store.
standalone: false

# Every pod has a volume, since each spools what it records while Kafka is away.
storageClass: ""  # empty: the cluster's default

gateway:
  replicas: 2
  storage: 10Gi
  resources:
    requests: {cpu: "1", memory: 1Gi}
  # How long a stopping pod goes on accepting calls, while proxies learn that it is leaving.
  stopDelaySeconds: 5
  # What keeps a caller on one replica, as stdio servers and translated sessions need: token, address or none.
  # The ingress can go by either. The Service can only go by address.
  affinity: token
processors:
  replicas: 1  # up to kafka.partitions
  storage: 1Gi
  resources:
    requests: {cpu: 500m, memory: 1Gi}
console:  # always one, since sign-in links and sign-outs are on its volume
  storage: 1Gi
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# For every pod.
user: 10001  # null leaves the choice to the platform, as OpenShift requires
env: []
podAnnotations: {}
serviceAccountName: ""
nodeSelector: {}
tolerations: []

# Serves the host of config.public_url and, if it is set, that of config.console.url.
ingress:
  enabled: false
  className: nginx
  tlsSecret: ""  # a certificate for those hosts; empty: the controller's own
  annotations: {}

# `callers`, `ingressController` and `monitoring` are lists of NetworkPolicy peers. An empty one admits nobody.
networkPolicy:
  enabled: true
  callers:  # to the gateway, which checks their tokens
    - namespaceSelector: {}
  ingressController:  # to the gateway and the console
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress-nginx}}
  monitoring:  # to the admin port, whose /metrics needs no sign-in
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  egress: []  # NetworkPolicy rules. With any, nothing else but DNS may be reached.

serviceMonitor:
  enabled: false
  labels: {}
