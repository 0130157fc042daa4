imagePullPolicy: IfNotPresent
imagePullSecrets: []
# What the objects' names begin with. By default it follows from the release's name.
fullnameOverride: ""
# If set, it replaces that of every pod, which runs as user 10001. OpenShift needs one with no user:
# {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
podSecurityContext: {}

coordinator:
  # With no tag, it is the chart's appVersion.
  image: ggufleet-coordinator
  replicas: 2
  # How long calls get to finish when a pod is told to stop.
  graceSeconds: 120
  # Flags, without their dashes: {routing: round-robin, max-waiting: 512}. A flag that can be
  # repeated takes a list: {cors-origin: ["https://app.example"]}
  settings: {}
  env: []
  envFrom: []
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # Of resources.requests.cpu.
    targetCPUUtilizationPercentage: 70
  # It runs a process for each whole core that it requests, up to 8. Allow 512Mi for each.
  resources:
    requests: {cpu: 1, memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  serviceAccountName: ""
  priorityClassName: ""
  initContainers: []
  extraVolumes: []
  extraVolumeMounts: []

# One pool of workers for each model, each with its changes to `worker`:
#   qwen: {model: "hf:Qwen/Qwen3-8B-GGUF:Q4_K_M", replicas: 4}
#   embedder: {model: "hf:sentence-transformers/all-MiniLM-L6-v2", gpu: false}
# With none, `worker` is the only pool.
pools: {}

worker:
  image: ggufleet-worker
  # hf:OWNER/REPO[@REVISION][:QUANT], or a path under /models in modelVolume.
  model: hf:HuggingFaceTB/SmolLM2-135M-Instruct
  replicas: 1
  # Whether workers take a gpuResource. If not, they run on the CPU.
  gpu: true
  # How many each takes. With several, it divides the model's layers among them.
  gpusPerWorker: 1
  # Such as nvidia.com/mig-3g.40gb or nvidia.com/gpu.shared.
  gpuResource: nvidia.com/gpu
  # Flags, without their dashes: {name: qwen, context: 16384, kv-type: q8_0}
  settings: {}
  # Such as HF_TOKEN, from a secret.
  env: []
  envFrom: []
  # Volume sources, such as {persistentVolumeClaim: {claimName: models}}. A cache that has none
  # lasts as long as its pod.
  modelVolume: {}
  modelCache: {}
  kernelCache: {}
  # How long a worker may take to download, compile and load.
  startupSeconds: 1800
  # true starts a new worker before it stops an old one, which takes a spare GPU. false stops one
  # first.
  surge: true
  # How long a worker that is told to stop goes on with the streams that no other can take, as the
  # last one of an old file must.
  graceSeconds: 25
  # It needs an adapter that serves Prometheus's metrics as custom.metrics.k8s.io.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # The most sequences that a worker should have, on average.
    waiting: 4
    running: 128
    # The most requests for each worker that should wait at the coordinators. 0 ignores them. The
    # adapter must then serve that queue by service too, or the pool never shrinks. With several
    # pools it needs settings.name, by which it finds its model's queue.
    queued: 0
  resources:
    requests: {cpu: 2, memory: 4Gi}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  serviceAccountName: ""
  priorityClassName: ""
  # They may mount the volume model-cache, to run `ggufleet pull`.
  initContainers: []
  extraVolumes: []
  extraVolumeMounts: []
  runtimeClassName: ""

service:
  type: ClusterIP
  annotations: {}

# The HTTP API from outside the cluster. /metrics is not routed.
ingress:
  enabled: false
  # Empty is any host.
  host: ""
  className: ""
  # Turn your controller's response buffering off here, and raise its timeouts and body size.
  annotations: {}
  # A secret with a certificate for the host.
  tlsSecret: ""

# The same through the Gateway API.
httpRoute:
  enabled: false
  # Such as [{name: gateway, namespace: gateways}]
  parentRefs: []
  hostnames: []
  annotations: {}
  # For a whole request. 0s is no limit, and "" leaves the gateway's own, which may cut a stream.
  timeout: 0s

# gRPC through the Gateway API. Give it another hostname than httpRoute's.
grpcRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  annotations: {}

sessions:
  # valkey runs one. url uses yours. sqlite allows only one coordinator.
  store: valkey
  # For url: redis://, rediss:// or valkey://. With existingSecret, it is that secret's sessions-url.
  url: ""
  # For valkey and sqlite. An empty size keeps sessions only as long as the pod.
  size: 2Gi
  storageClassName: ""

valkey:
  image: valkey/valkey:9.1
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# A secret with api-keys (a line a key: NAME KEY), worker-token, and valkey-password or
# sessions-url. With none, the chart makes one, and keeps its values through upgrades.
existingSecret: ""

# Names of secrets with tls.crt, tls.key and ca.crt, as cert-manager makes them.
tls:
  # For the public gRPC and HTTP ports.
  publicSecret: ""
  # For mutual TLS between coordinators and workers.
  workerSecret: ""

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may call coordinators, and that may scrape. Empty is anybody.
  clients: []
  scrapers: []

monitoring:
  # A ServiceMonitor and a PrometheusRule. auto is where the Prometheus Operator is installed.
  operator: auto
  # What your Prometheus selects those by, such as {release: kube-prometheus-stack}
  labels: {}
  interval: 15s
  # A ConfigMap for Grafana's sidecar.
  dashboard: true
