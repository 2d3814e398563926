{{- $isMoving := include "convcache.isMoving" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "convcache.name" . }}
  labels: {{- include "convcache.servers" . | nindent 4 }}
spec:
  replicas: {{ include "convcache.replicas" . }}
  selector:
    matchLabels: {{- include "convcache.servers" . | nindent 6 }}
  {{- if and .Values.postgresql.secret (not $isMoving) }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  # Clients resolve the Service's name at most once in 30 seconds.
  minReadySeconds: 35
  {{- else }}
  strategy: {type: Recreate}
  {{- end }}
  template:
    metadata:
      labels: {{- include "convcache.servers" . | nindent 8 }}
    spec:
      {{- include "convcache.pod" . | nindent 6 }}
      # The pause before it stops, 10 s for calls under way, and 10 s to save its statistics.
      terminationGracePeriodSeconds: 30
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "convcache.servers" . | nindent 14 }}
      initContainers:
        {{- if $isMoving }}
        # The old server has stopped by now, so the copy lacks nothing.
        - name: move
          command:
            - sh
            - -ec
            - |
              convcache-server migrate --database sqlite:////sqlite/convcache.db
              convcache-server copy --if-empty --database sqlite:////sqlite/convcache.db "$CONVCACHE_DATABASE"
          {{- include "convcache.server" . | nindent 10 }}
          volumeMounts: {{- include "convcache.mounts" . | nindent 12 }}
            - {name: sqlite, mountPath: /sqlite}
        {{- end }}
        # A step of its own, so that no probe cuts a long migration short.
        - name: migrate
          command: [convcache-server, migrate]
          {{- include "convcache.server" . | nindent 10 }}
          volumeMounts: {{- include "convcache.mounts" . | nindent 12 }}
        {{- range $number, $token := .Values.tokens }}
        - name: token-{{ $number }}
          command:
            - convcache-server
            - token
            - create
            - --role={{ required "each token needs a role" .role }}
            {{- range .namespaces }}
            - {{ printf "--namespace=%v" . | quote }}
            {{- end }}
            - --from-file=/token/token
            - "--"
            - {{ required "each token needs a name" .name | quote }}
          {{- include "convcache.server" $ | nindent 10 }}
          volumeMounts: {{- include "convcache.mounts" $ | nindent 12 }}
            - {name: token-{{ $number }}, mountPath: /token, readOnly: true}
        {{- end }}
      containers:
        - name: server
          command: [convcache-server, serve]
          {{- include "convcache.server" . | nindent 10 }}
          ports:
            - {name: grpc, containerPort: 7411}
            - {name: http, containerPort: 7412}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Not /readyz: a restart does not bring the database back.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Until DNS no longer gives this pod's address.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts: {{- include "convcache.mounts" . | nindent 12 }}
            {{- if include "convcache.tlsSecret" . }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $isMoving }}
        - name: sqlite
          persistentVolumeClaim: {claimName: {{ include "convcache.name" . }}}
        {{- end }}
        {{- if .Values.postgresql.secret }}
        - {name: data, emptyDir: {}}
        {{- else }}
        - name: data
          persistentVolumeClaim: {claimName: {{ include "convcache.name" . }}}
        {{- end }}
        {{- with include "convcache.tlsSecret" . }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- range $number, $token := .Values.tokens }}
        - name: token-{{ $number }}
          secret: {secretName: {{ required "each token needs a secret" .secret | quote }}}
        {{- end }}
