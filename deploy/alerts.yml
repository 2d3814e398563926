# Prometheus's alert rules, for servers that are scraped as the job "convcache".
# Jobs carry on without the cache, so none of these need wake anyone.
groups:
  - name: convcache
    rules:
      - alert: ConvcacheDown
        expr: absent(convcache_ready{job="convcache"} == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No server is ready, so every job tunes for itself.
      - alert: ConvcacheReplicaNotReady
        expr: up{job="convcache"} == 0 or convcache_ready{job="convcache"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down, or cannot use its database."
      - alert: ConvcacheCallsFailing
        # By method, so that look-ups do not hide the writes that a full disk fails.
        expr: |
          sum by (method) (rate(convcache_calls_total{code=~"UNAVAILABLE|INTERNAL"}[10m]))
            / sum by (method) (rate(convcache_calls_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the calls of {{ $labels.method }} fail. The servers' logs say why.
      - alert: ConvcacheOverloaded
        expr: sum(rate(convcache_calls_total{code="RESOURCE_EXHAUSTED"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Servers keep refusing calls. Add replicas, or raise --max-calls or --max-streams.
      - alert: ConvcacheSlowLookups
        expr: |
          histogram_quantile(0.99, sum by (le) (rate(convcache_call_seconds_bucket{method="Lookup"}[10m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One look-up in a hundred takes over a second. Clients give up after five.
      - alert: ConvcacheMostlyMisses
        expr: |
          sum(rate(convcache_lookups_total{result!="hit"}[1h])) / sum(rate(convcache_lookups_total[1h])) > 0.5
            and sum(increase(convcache_lookups_total[1h])) > 1000
        for: 2h
        labels: {severity: info}
        annotations:
          summary: Most look-ups miss. `convcache wanted` lists them, and idle workers can tune them.
