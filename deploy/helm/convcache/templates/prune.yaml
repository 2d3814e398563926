{{- if .Values.prune.schedule }}
{{- $authority := include "convcache.authoritySecret" . }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "convcache.name" . }}-prune
  labels: {{- include "convcache.labels" . | nindent 4 }}
spec:
  schedule: {{ quote .Values.prune.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        metadata:
          labels: {{- include "convcache.labels" . | nindent 12 }}
        spec:
          {{- include "convcache.pod" . | nindent 10 }}
          restartPolicy: Never
          containers:
            {{- range $number, $namespace := .Values.prune.namespaces }}
            - name: prune-{{ $number }}
              command: [convcache, prune, --unused-for, {{ quote $.Values.prune.unusedFor }}, "--yes"]
              {{- include "convcache.container" $ | nindent 14 }}
              resources:
                requests: {cpu: 100m, memory: 128Mi}
              env:
                - {name: CONVCACHE_SERVER, value: {{ include "convcache.address" $ | quote }}}
                - {name: CONVCACHE_NAMESPACE, value: {{ quote $namespace }}}
                {{- if eq $.Values.auth "token" }}
                - name: CONVCACHE_TOKEN
                  valueFrom:
                    secretKeyRef: {name: {{ quote $.Values.prune.tokenSecret }}, key: token}
                {{- end }}
                {{- if $authority }}
                - {name: CONVCACHE_TLS_CA, value: /tls/ca.crt}
              volumeMounts:
                - {name: tls, mountPath: /tls, readOnly: true}
                {{- else if $.Values.tls.secret }}
                - {name: CONVCACHE_TLS, value: "1"}
                {{- end }}
            {{- end }}
          {{- if $authority }}
          volumes:
            - name: tls
              secret:
                secretName: {{ quote $authority }}
                items: [{key: ca.crt, path: ca.crt}]
          {{- end }}
{{- end }}
