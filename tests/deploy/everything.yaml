# Values that use every part of the chart.
imagePullSecrets: [{name: registry}]
coordinator:
  image: registry.example:5000/ggufleet-coordinator
  replicas: 3
  settings: {max-waiting: 1000000, share-prefixes: true, cors-origin: ["http://a", "http://b"]}
  nodeSelector: {tier: cpu}
  autoscaling: {enabled: true, maxReplicas: 5}
  podLabels: {team: llm}
  serviceAccountName: front
  envFrom: [{secretRef: {name: extra}}]
  extraVolumes: [{name: notes, configMap: {name: notes}}]
  extraVolumeMounts: [{name: notes, mountPath: /notes}]
worker:
  image: registry.example:5000/ggufleet-worker:nightly
  nodeSelector: {tier: gpu}
  runtimeClassName: nvidia
  settings: {kv-type: q8_0}
  kernelCache: {persistentVolumeClaim: {claimName: kernels}}
  autoscaling: {enabled: true}
  podLabels: {team: gpus}
  serviceAccountName: back
  priorityClassName: system-cluster-critical
  initContainers:
    - name: pull
      image: registry.example:5000/ggufleet-worker:nightly
      command: [ggufleet, pull, "hf:Qwen/Qwen3-8B-GGUF:Q4_K_M"]
      volumeMounts: [{name: model-cache, mountPath: /cache/models}]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  extraVolumes: [{name: templates, configMap: {name: templates}}]
  extraVolumeMounts: [{name: templates, mountPath: /templates}]
pools:
  qwen:
    model: hf:Qwen/Qwen3-8B-GGUF:Q4_K_M
    gpuResource: nvidia.com/mig-3g.40gb
    settings: {name: qwen, cuda-kernels: portable}
    env: [{name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hub, key: token}}}]
    modelCache: {persistentVolumeClaim: {claimName: hub}}
    autoscaling: {maxReplicas: 16, queued: 4}
  small:
    model: /models/small.gguf
    modelVolume: {persistentVolumeClaim: {claimName: models}}
    gpu: false
    surge: false
    replicas: 2
    runtimeClassName: ""
    tolerations: []
    autoscaling: {enabled: false}
ingress: {enabled: true, host: "*.llm.example", className: edge, tlsSecret: edge}
httpRoute: {enabled: true, parentRefs: [{name: edge}], hostnames: [llm.example]}
grpcRoute: {enabled: true, parentRefs: [{name: edge}], hostnames: [grpc.llm.example]}
tls: {publicSecret: public, workerSecret: internal}
networkPolicy:
  clients: [{namespaceSelector: {matchLabels: {team: apps}}}]
  scrapers: [{namespaceSelector: {matchLabels: {team: monitoring}}}]
monitoring: {operator: true, labels: {release: prometheus}}
