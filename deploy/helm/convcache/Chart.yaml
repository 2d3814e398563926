apiVersion: v2
name: convcache
description: Tune each convolution once for a whole GPU fleet.
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.25.0-0"
