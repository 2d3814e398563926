# Build it from the Dockerfile, and push it to your registry. The tag defaults to the chart's version.
image:
  repository: convcache
  tag: ""
  # For example [{name: registry}].
  pullSecrets: []

postgresql:
  # A Secret whose `key` holds postgresql://USER:PASSWORD@HOST/NAME. Without one, it uses SQLite.
  secret: ""
  key: url

sqlite:
  size: 10Gi
  # It must give a block device: SQLite's WAL does not work over NFS.
  storageClass: ""

# The default is 1 on SQLite, which allows no more, and 2 on PostgreSQL.
replicas: null

# With `none`, whoever reaches the Service chooses the algorithms that your GPUs run.
auth: token

# Each is stored when a server starts, from the key `token` of its Secret. For example:
#   - {name: jobs, role: write, secret: convcache-jobs, namespaces: [vision]}
tokens: []

tls:
  # A Secret of the type kubernetes.io/tls, valid for the Service's name. If your own authority
  # signed it, it also needs `ca.crt`, for `prune`.
  secret: ""
  privateAuthority: true
  # Whether to make a certificate and its authority if `secret` is empty. The default is to do so with
  # `auth: token`. With false, the jobs' tokens cross the cluster in clear text, and `prune` is refused.
  generate: null

# More of the server's variables, such as CONVCACHE_MAX_CALLS.
env: {}

# A server uses at most about one core, and 0.1 MB for each connected worker.
resources:
  requests: {cpu: "1", memory: 512Mi}
  limits: {memory: 2Gi}

nodeSelector: {}
tolerations: []

prune:
  # For example "0 3 * * 0". Without one, nothing is pruned.
  schedule: ""
  unusedFor: 90d
  namespaces: [default]
  # A Secret whose key `token` has the role admin.
  tokenSecret: ""

# It needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}
