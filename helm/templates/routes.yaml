{{- $name := include "ggufleet.name" . }}
{{- $labels := include "ggufleet.labels" (list $ "coordinator") }}
{{- /* /metrics shares the HTTP port and needs no key, so only the API's paths are routed. */}}
{{- $paths := list "/v1" "/tokenize" "/detokenize" "/health" }}

{{- with .Values.ingress }}
{{- if .enabled }}
{{- if and .tlsSecret (not .host) }}{{ fail "ingress.tlsSecret needs ingress.host" }}{{ end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ .annotations | default dict | toJson }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls: [{hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}]
  {{- end }}
  rules:
    - http:
        paths:
          {{- range $paths }}
          - path: {{ . }}
            pathType: Prefix
            backend: {service: {name: {{ $name }}, port: {number: 8080}}}
          {{- end }}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}

{{- range $key, $kind := dict "httpRoute" "HTTPRoute" "grpcRoute" "GRPCRoute" }}
{{- with get $.Values $key }}
{{- if .enabled }}
{{- if not .parentRefs }}{{ fail (printf "%s.parentRefs must name a Gateway, as in [{name: gateway}]" $key) }}{{ end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ .annotations | default dict | toJson }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    {{- if eq $kind "GRPCRoute" }}
    - backendRefs: [{name: {{ $name }}, port: 50051}]
    {{- else }}
    - backendRefs: [{name: {{ $name }}, port: 8080}]
      matches:
        {{- range $paths }}
        - path: {type: PathPrefix, value: {{ . }}}
        {{- end }}
      {{- with .timeout }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
