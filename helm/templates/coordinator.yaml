{{- $name := include "ggufleet.name" . }}
{{- $secret := include "ggufleet.secret" . }}
{{- $labels := include "ggufleet.labels" (list $ "coordinator") }}
{{- $own := .Values.coordinator }}
{{- $store := .Values.sessions.store }}
{{- $scheme := .Values.tls.publicSecret | empty | ternary "HTTP" "HTTPS" }}
{{- $scaling := $own.autoscaling | default dict }}
{{- include "ggufleet.checkSettings" (list $ "coordinator" "coordinator" $own) }}

{{- $flags := dict "grace-seconds" $own.graceSeconds }}
{{- $_ := set $flags "api-keys-file" "/secrets/api-keys" }}
{{- $_ = set $flags "worker-token-file" "/secrets/worker-token" }}
{{- /* A pod sees all of its node's cores, so the coordinator is told how many are its own. */}}
{{- with (($own.resources).requests).cpu }}
{{- $cpu := toString . }}
{{- $cores := divf (trimSuffix "m" $cpu) (hasSuffix "m" $cpu | ternary 1000 1) }}
{{- $_ = set $flags "processes" (floor $cores | max 1 | min 8) }}
{{- end }}
{{- if .Values.tls.publicSecret }}
{{- $_ = merge $flags (dict "tls-cert" "/tls/public/tls.crt" "tls-key" "/tls/public/tls.key") }}
{{- end }}
{{- if .Values.tls.workerSecret }}
{{- $_ = merge $flags (dict "worker-tls-cert" "/tls/worker/tls.crt" "worker-tls-key" "/tls/worker/tls.key" "worker-tls-ca" "/tls/worker/ca.crt") }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-coordinator
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $scaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  {{- if eq $store "sqlite" }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- else }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (fromYaml $labels) ($own.podLabels | default dict) | toJson }}
      annotations: {{ merge (dict "checksum/sessions-url" (sha256sum .Values.sessions.url)) $own.podAnnotations | toJson }}
    spec:
      {{- include "ggufleet.pod" (list $ $own) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $own.graceSeconds 10 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      {{- with $own.initContainers }}
      initContainers: {{ toJson . }}
      {{- end }}
      containers:
        - name: coordinator
          {{- include "ggufleet.container" (list $ $own.image) | nindent 10 }}
          args: ["--worker-dns", "{{ $name }}-workers.{{ .Release.Namespace }}.svc:50052"]
          env:
            {{- if eq $store "valkey" }}
            - name: VALKEY_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ $secret }}, key: valkey-password}}
            - name: GGUFLEET_SESSIONS
              value: valkey://:$(VALKEY_PASSWORD)@{{ $name }}-valkey:6379
            {{- else if eq $store "url" }}
            - name: GGUFLEET_SESSIONS
              valueFrom: {secretKeyRef: {name: {{ $secret }}, key: sessions-url}}
            {{- else }}
            - name: GGUFLEET_SESSIONS
              value: /sessions/sessions.db
            {{- end }}
            {{- include "ggufleet.env" (list $flags $own) | trim | nindent 12 }}
          {{- with $own.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          lifecycle:
            # New calls keep coming until every node has dropped the pod from the service.
            preStop: {sleep: {seconds: 5}}
          resources: {{ toJson $own.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            {{- if eq $store "sqlite" }}
            - {name: sessions, mountPath: /sessions}
            {{- end }}
            {{- if .Values.tls.publicSecret }}
            - {name: public-tls, mountPath: /tls/public, readOnly: true}
            {{- end }}
            {{- if .Values.tls.workerSecret }}
            - {name: worker-tls, mountPath: /tls/worker, readOnly: true}
            {{- end }}
            {{- include "ggufleet.items" $own.extraVolumeMounts | trim | nindent 12 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: secrets, secret: {secretName: {{ $secret }}}}
        {{- if eq $store "sqlite" }}
        - {{ include "ggufleet.sessionsVolume" . | indent 10 | trim }}
        {{- end }}
        {{- with .Values.tls.publicSecret }}
        - {name: public-tls, secret: {secretName: {{ . }}}}
        {{- end }}
        {{- with .Values.tls.workerSecret }}
        - {name: worker-tls, secret: {secretName: {{ . }}}}
        {{- end }}
        {{- include "ggufleet.items" $own.extraVolumes | trim | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-coordinator
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- if $scaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}-coordinator
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-coordinator}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $scaling.targetCPUUtilizationPercentage }}}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
