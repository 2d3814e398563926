{{- if and (not .Values.postgresql.secret) (gt (int (include "convcache.replicas" .)) 1) }}
{{- fail "SQLite takes one server. For more replicas, set postgresql.secret" }}
{{- end }}
{{- if not (has .Values.auth (list "token" "none")) }}
{{- fail "auth must be token or, to let whoever reaches the Service write, none" }}
{{- end }}
{{- range keys (pick .Values.env "CONVCACHE_AUTH" "CONVCACHE_DATABASE" "CONVCACHE_HTTP" "CONVCACHE_LISTEN") }}
{{- fail (printf "env cannot set %s, which the chart sets" .) }}
{{- end }}
{{- if and .Values.tokens (ne .Values.auth "token") }}
{{- fail "tokens would protect nothing with auth: none" }}
{{- end }}
{{- if and .Values.prune.schedule (eq .Values.auth "token") (not .Values.prune.tokenSecret) }}
{{- fail "prune needs prune.tokenSecret, with a token of the role admin" }}
{{- end }}
{{- if and .Values.prune.schedule (eq .Values.auth "token") (not (include "convcache.tlsSecret" .)) }}
{{- fail "prune would send the admin token in clear text. Set tls.secret or tls.generate=true" }}
{{- end }}
{{- /* TLS shuts out every job that is set up for clear text, so a default must not turn it on. */}}
{{- if and (include "convcache.generatedSecret" .) (kindIs "invalid" .Values.tls.generate) }}
{{- with lookup "apps/v1" "Deployment" .Release.Namespace (include "convcache.name" .) }}
{{- if not (contains "CONVCACHE_SERVER_TLS_CERT" (toJson .spec.template.spec.containers)) }}
{{- fail "this release serves clear text, and TLS is now the default. Set tls.generate=true, and then give your jobs the ca.crt that Helm names. Or set tls.generate=false to keep clear text" }}
{{- end }}
{{- end }}
{{- end }}
