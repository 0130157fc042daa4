{{- $name := include "ggufleet.name" . }}
{{- $store := .Values.sessions.store }}
{{- $labels := include "ggufleet.labels" (list $ "sessions") }}

{{- if and (eq $store "sqlite") (.Values.coordinator.autoscaling).enabled }}
{{- fail "several coordinators cannot share SQLite; turn coordinator.autoscaling off, or set sessions.store to valkey or url" }}
{{- end }}
{{- if and (eq $store "sqlite") (gt (int .Values.coordinator.replicas) 1) }}
{{- fail "several coordinators cannot share SQLite; set coordinator.replicas to 1, or sessions.store to valkey or url" }}
{{- end }}
{{- if and (eq $store "url") (not .Values.sessions.url) (not .Values.existingSecret) }}
{{- fail "sessions.store is url; set sessions.url, or existingSecret to a secret with sessions-url" }}
{{- end }}
{{- if and .Values.sessions.url (or (ne $store "url") .Values.existingSecret) }}
{{- fail "sessions.url would be ignored; set sessions.store to url, and with existingSecret put the URL in that secret as sessions-url" }}
{{- end }}

{{- if and (ne $store "url") .Values.sessions.size }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-sessions
  labels: {{- $labels | nindent 4 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.sessions.storageClassName }}
  storageClassName: {{ . }}
  {{- end }}
  resources: {requests: {storage: {{ .Values.sessions.size }}}}
{{- end }}

{{- if eq $store "valkey" }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-valkey
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "ggufleet.pod" (list $ .Values.valkey) | nindent 6 }}
      containers:
        - name: valkey
          {{- include "ggufleet.container" (list $ .Values.valkey.image) | nindent 10 }}
          command: [valkey-server]
          args: [--port, "6379", --dir, /data, --appendonly, "yes", --appendfsync, always, --requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ include "ggufleet.secret" . }}, key: valkey-password}}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
          resources: {{ toJson .Values.valkey.resources }}
          volumeMounts:
            - {name: sessions, mountPath: /data}
      volumes:
        - {{ include "ggufleet.sessionsVolume" . | indent 10 | trim }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-valkey
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
{{- end }}
