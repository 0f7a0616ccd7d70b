# Lets the exporter read every GPU through NVML. Jobs can still use them all.
services:
  exporter:
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu, utility]
