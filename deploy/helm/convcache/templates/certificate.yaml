{{- with $secret := include "convcache.generatedSecret" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secret }}
  labels: {{- include "convcache.labels" $ | nindent 4 }}
  annotations:
    # Jobs trust this authority, so it outlives the release, as the data does.
    helm.sh/resource-policy: keep
type: kubernetes.io/tls
{{- with lookup "v1" "Secret" $.Release.Namespace $secret }}
data: {{ toJson .data }}
{{- else }}
{{- $name := include "convcache.name" $ }}
{{- $qualified := printf "%s.%s" $name $.Release.Namespace }}
{{- /* The loopback names are for `kubectl port-forward` and `kubectl exec`. */}}
{{- $hosts := list $name $qualified (print $qualified ".svc") (print $qualified ".svc.cluster.local") "localhost" }}
{{- /* The authority's key is not stored, so it can sign nothing else. */}}
{{- $authority := genCA (print $name " authority") 3650 }}
{{- $issued := genSignedCert $name (list "127.0.0.1") $hosts 3650 $authority }}
data:
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $issued.Cert }}
  tls.key: {{ b64enc $issued.Key }}
{{- end }}
{{- end }}
