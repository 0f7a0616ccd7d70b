apiVersion: v2
name: nccl-exporter
description: Finds the rank that hangs a GPU training job, and tells Prometheus
type: application
# `make generate` copies these two from exporter/nccl_exporter/__init__.py.
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
keywords: [nccl, gpu, pytorch, prometheus, monitoring]
