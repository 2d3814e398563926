version: v2
modules:
  - path: protos
lint:
  use: [STANDARD]
  # XLA's names must stay as they are, and a private package has no version.
  ignore: [protos/convcache/v1/dnn.proto, protos/convcache/_xla, protos/convcache/_core]
breaking:
  use: [FILE]
  ignore: [protos/convcache/_xla, protos/convcache/_core]
