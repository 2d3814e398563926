{{- define "convcache.name" -}}
{{- $name := ternary .Release.Name (printf "%s-convcache" .Release.Name) (contains "convcache" .Release.Name) -}}
{{- /* A CronJob's name has at most 52 characters. */ -}}
{{- $name | trunc 46 | trimSuffix "-" -}}
{{- end -}}

{{- define "convcache.labels" -}}
app.kubernetes.io/name: convcache
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "convcache.servers" -}}
{{ include "convcache.labels" . }}
app.kubernetes.io/component: server
{{- end -}}

{{- define "convcache.address" -}}
{{ include "convcache.name" . }}.{{ .Release.Namespace }}.svc:7411
{{- end -}}

{{- /* Not empty in the upgrade that moves a release from SQLite to PostgreSQL, or tries that again. */ -}}
{{- define "convcache.isMoving" -}}
{{- if .Values.postgresql.secret }}
{{- with lookup "apps/v1" "Deployment" .Release.Namespace (include "convcache.name" .) }}
{{- $volumes := toJson .spec.template.spec.volumes }}
{{- $hasMoved := and (contains "\"name\":\"sqlite\"" $volumes) (dig "status" "readyReplicas" 0 .) }}
{{- if and (contains "persistentVolumeClaim" $volumes) (not $hasMoved) }}yes{{ end }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "convcache.replicas" -}}
{{- if include "convcache.isMoving" . }}1
{{- else if kindIs "invalid" .Values.replicas }}{{ if .Values.postgresql.secret }}2{{ else }}1{{ end }}
{{- else }}{{ int .Values.replicas }}{{ end -}}
{{- end -}}

{{- /* The name of the Secret that the chart makes, or nothing if it makes none. */ -}}
{{- define "convcache.generatedSecret" -}}
{{- $isWanted := ternary (eq (toString .Values.auth) "token") .Values.tls.generate (kindIs "invalid" .Values.tls.generate) -}}
{{- if and $isWanted (not .Values.tls.secret) }}{{ include "convcache.name" . }}-generated-tls{{ end -}}
{{- end -}}

{{- /* The name of the Secret with the server's certificate, or nothing without TLS. */ -}}
{{- define "convcache.tlsSecret" -}}
{{- .Values.tls.secret | default (include "convcache.generatedSecret" .) -}}
{{- end -}}

{{- /* The same, if clients need its `ca.crt`. */ -}}
{{- define "convcache.authoritySecret" -}}
{{- if or .Values.tls.privateAuthority (not .Values.tls.secret) }}{{ include "convcache.tlsSecret" . }}{{ end -}}
{{- end -}}

{{- define "convcache.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end -}}

{{- define "convcache.container" -}}
image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{- /* What the server and the steps before it share. */ -}}
{{- define "convcache.server" -}}
{{ include "convcache.container" . }}
resources: {{ toJson .Values.resources }}
env:
  - name: CONVCACHE_DATABASE
    {{- with .Values.postgresql.secret }}
    valueFrom:
      secretKeyRef: {name: {{ quote . }}, key: {{ quote $.Values.postgresql.key }}}
    {{- else }}
    value: sqlite:////data/convcache.db
    {{- end }}
  {{- $ours := dict "CONVCACHE_LISTEN" "0.0.0.0:7411" "CONVCACHE_HTTP" "0.0.0.0:7412" "CONVCACHE_LOG_FORMAT" "json" }}
  {{- $_ := set $ours "CONVCACHE_AUTH" .Values.auth }}
  {{- if include "convcache.tlsSecret" . }}
  {{- $_ = set $ours "CONVCACHE_SERVER_TLS_CERT" "/tls/tls.crt" }}
  {{- $_ = set $ours "CONVCACHE_SERVER_TLS_KEY" "/tls/tls.key" }}
  {{- end }}
  {{- range $name, $value := mergeOverwrite $ours .Values.env }}
  {{- /* YAML's numbers arrive as floats, which would print as 1e+06. */}}
  - {name: {{ quote $name }}, value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}}
  {{- end }}
{{- end -}}

{{- define "convcache.mounts" -}}
- {name: data, mountPath: /data}
- {name: tmp, mountPath: /tmp}
{{- end -}}
