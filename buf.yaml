version: v2
modules:
  - path: protos
lint:
  use: [STANDARD]
  # Its names are XLA's, and must stay so.
  ignore: [protos/convcache/v1/dnn.proto]
breaking:
  use: [FILE]
