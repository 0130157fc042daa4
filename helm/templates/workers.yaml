{{- $name := include "ggufleet.name" . }}
{{- include "ggufleet.checkSettings" (list $ "worker" "worker" .Values.worker) }}
{{- range $pool, $changes := .Values.pools }}
{{- include "ggufleet.checkSettings" (list $ "worker" (print "pools." $pool) $changes) }}
{{- end }}
# One name for the ready workers of every pool, so that a new pool restarts no coordinator.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-workers
  labels: {{- include "ggufleet.labels" (list $ "worker") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "ggufleet.labels" (list $ "worker") | nindent 4 }}
  ports:
    - {name: grpc, port: 50052, targetPort: grpc, appProtocol: grpc}
    - {name: http, port: 8080, targetPort: http}

{{- range $pool, $own := include "ggufleet.pools" . | fromJson }}
{{- $labels := include "ggufleet.labels" (list $ "worker" $pool) }}
{{- /* helm upgrade --reuse-values lacks the values that a chart has gained, so they have defaults here. */}}
{{- $grace := dig "graceSeconds" 25 $own }}
{{- $gpus := dig "gpusPerWorker" 1 $own | int }}
{{- $cuda := eq $gpus 1 | ternary "cuda" (print "cuda:" (until $gpus | join ",")) }}
{{- $flags := dict "device" ($own.gpu | ternary $cuda "cpu") "worker-token-file" "/secrets/worker-token" "grace-seconds" $grace }}
{{- if $.Values.tls.workerSecret }}
{{- $_ := merge $flags (dict "tls-cert" "/tls/tls.crt" "tls-key" "/tls/tls.key" "tls-ca" "/tls/ca.crt") }}
{{- end }}
{{- $resources := $own.resources | default dict }}
{{- if $own.gpu }}
{{- $_ := merge $resources (dict "limits" (dict ($own.gpuResource | default "nvidia.com/gpu") $gpus)) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-worker-{{ $pool }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ $own.surge | ternary 1 0 }}, maxUnavailable: {{ $own.surge | ternary 0 1 }}}
  # Coordinators must find a new worker before the next old one goes, and DNS is cached for 30 s.
  minReadySeconds: 45
  progressDeadlineSeconds: {{ add $own.startupSeconds 600 }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (fromYaml $labels) ($own.podLabels | default dict) | toJson }}
      annotations: {{ toJson $own.podAnnotations }}
    spec:
      {{- include "ggufleet.pod" (list $ $own) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $grace 5 }}
      {{- with $own.initContainers }}
      initContainers: {{ toJson . }}
      {{- end }}
      containers:
        - name: worker
          {{- include "ggufleet.container" (list $ $own.image) | nindent 10 }}
          args: [{{ quote $own.model }}]
          env: {{- include "ggufleet.env" (list $flags $own) | trim | nindent 12 }}
          {{- with $own.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: {{ div $own.startupSeconds 2 }}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: model-cache, mountPath: /cache/models}
            - {name: kernel-cache, mountPath: /cache/kernels}
            {{- if $own.modelVolume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- if $.Values.tls.workerSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- include "ggufleet.items" $own.extraVolumeMounts | trim | nindent 12 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: secrets
          secret:
            secretName: {{ include "ggufleet.secret" $ }}
            items: [{key: worker-token, path: worker-token}]
        - {{ merge (dict "name" "model-cache") ($own.modelCache | default (dict "emptyDir" dict)) | toJson }}
        - {{ merge (dict "name" "kernel-cache") ($own.kernelCache | default (dict "emptyDir" dict)) | toJson }}
        {{- with $own.modelVolume }}
        - {{ merge (dict "name" "models") . | toJson }}
        {{- end }}
        {{- with $.Values.tls.workerSecret }}
        - {name: tls, secret: {secretName: {{ . }}}}
        {{- end }}
        {{- include "ggufleet.items" $own.extraVolumes | trim | nindent 8 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-worker-{{ $pool }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}-worker-{{ $pool }}
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-worker-{{ $pool }}}
  minReplicas: {{ $own.autoscaling.minReplicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  # On waiting sequences alone, a pool would shrink whenever it was just large enough.
  metrics:
    {{- range list "waiting" "running" }}
    - type: Pods
      pods:
        metric: {name: ggufleet_num_requests_{{ . }}}
        target: {type: AverageValue, averageValue: {{ get $own.autoscaling . | quote }}}
    {{- end }}
    {{- with $own.autoscaling.queued }}
    {{- $model := get ($own.settings | default dict) "name" | toString }}
    {{- $selectable := regexMatch "^[A-Za-z0-9]([-\\w.]{0,61}[A-Za-z0-9])?$" $model }}
    {{- if and (not $selectable) (gt (len $.Values.pools) 1) }}
    {{- fail (printf "pools.%s has autoscaling.queued, so it needs a settings.name that is a valid label value" $pool) }}
    {{- end }}
    # A worker is given little more than it can run. The rest of the queue is at the coordinators.
    - type: Object
      object:
        describedObject: {apiVersion: v1, kind: Service, name: {{ $name }}}
        metric:
          name: ggufleet_num_requests_waiting
          {{- if $selectable }}
          selector: {matchLabels: {model_name: {{ quote $model }}}}
          {{- end }}
        target: {type: AverageValue, averageValue: {{ quote . }}}
    {{- end }}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
{{- end }}
