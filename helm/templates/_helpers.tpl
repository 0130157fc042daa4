{{- define "ggufleet.name" -}}
{{- $name := contains "ggufleet" .Release.Name | ternary .Release.Name (print .Release.Name "-ggufleet") -}}
{{- $name = .Values.fullnameOverride | default $name -}}
{{- if gt (len $name) 36 }}{{ $name = print (trunc 29 $name) "-" (sha256sum $name | trunc 6) }}{{ end -}}
{{- $name -}}
{{- end }}

{{- define "ggufleet.secret" -}}
{{ .Values.existingSecret | default (include "ggufleet.name" .) }}
{{- end }}

{{/* The `fleet` label of this release's metrics. */}}
{{- define "ggufleet.fleet" -}}
{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end }}

{{/* Takes (list $ COMPONENT), or (list $ "worker" POOL). */}}
{{- define "ggufleet.labels" -}}
app.kubernetes.io/name: ggufleet
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- if eq (len .) 3 }}
ggufleet/pool: {{ last . | quote }}
{{- end }}
{{- end }}

{{/* Each pool's whole values, by its name, as JSON. */}}
{{- define "ggufleet.pools" -}}
{{- $pools := dict }}
{{- range $name, $changes := .Values.pools | default (dict "default" dict) }}
{{- $_ := set $pools $name (mergeOverwrite (deepCopy $.Values.worker) $changes) }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{/* Takes (list $ IMAGE). */}}
{{- define "ggufleet.container" -}}
{{- $root := first . }}{{ $image := last . -}}
image: {{ contains ":" (base $image) | ternary $image (print $image ":" $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $root.Values.imagePullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes (list $ VALUES), where the values may say how to place the pod. */}}
{{- define "ggufleet.pod" -}}
# A service named ggufleet would set GGUFLEET_PORT to a URL.
enableServiceLinks: false
automountServiceAccountToken: false
{{- with (first .).Values.podSecurityContext }}
securityContext: {{ toJson . }}
{{- else }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "runtimeClassName" "serviceAccountName" "priorityClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list FLAGS VALUES): the chart's flags, then the values' `settings` and `env`. */}}
{{- define "ggufleet.env" -}}
{{- range $flag, $value := mergeOverwrite (dict "log-format" "json") (first .) (last .).settings }}
- name: GGUFLEET_{{ $flag | replace "-" "_" | upper }}
  {{- if kindIs "slice" $value }}{{ $value = join "," $value }}{{ end }}
  {{- /* Helm's YAML reads a bare off as false. Switches take either word, and choices only off. */}}
  {{- if and (kindIs "bool" $value) (not $value) }}{{ $value = "off" }}{{ end }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- include "ggufleet.items" (last .).env }}
{{- end }}

{{/* Takes (list $ COMMAND PATH VALUES). A command would silently ignore a misspelt variable. */}}
{{- define "ggufleet.checkSettings" -}}
{{- $command := index . 1 }}{{ $path := index . 2 }}
{{- $flags := get ((first .).Files.Get "files/flags.json" | fromJson) $command }}
{{- range $flag, $_ := (last .).settings }}
{{- if not (has $flag $flags) }}
{{- fail (printf "%s.settings has %q, which is no flag of `ggufleet %s`; its flags are %s" $path $flag $command (join ", " $flags)) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a list, and continues a block list with its items. */}}
{{- define "ggufleet.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "ggufleet.sessionsVolume" -}}
name: sessions
{{- if .Values.sessions.size }}
persistentVolumeClaim: {claimName: {{ include "ggufleet.name" . }}-sessions}
{{- else }}
emptyDir: {}
{{- end }}
{{- end }}
