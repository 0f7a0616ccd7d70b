# Build from the repository's root: docker build -f deploy/Dockerfile -t REGISTRY/nccl-exporter:VERSION .
# BASE needs sh, Python 3.11 or newer with venv, and glibc (NVML does not load under musl).
ARG BASE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE} AS build
# For a mirror, or for a build with no network. pip reads these from its environment.
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_NO_INDEX
COPY pyproject.toml README.md LICENSE /src/
COPY exporter /src/exporter
RUN python3 -m venv /opt/nccl-exporter \
    && /opt/nccl-exporter/bin/pip install --no-cache-dir /src \
    && /opt/nccl-exporter/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
LABEL org.opencontainers.image.title="nccl-exporter" \
      org.opencontainers.image.description="Finds the rank that hangs a GPU training job, and tells Prometheus" \
      org.opencontainers.image.licenses="Apache-2.0 AND LGPL-2.1-or-later AND LGPL-3.0-or-later"
# The root is read-only at run time, so a base that ships no bytecode would compile it at every start.
RUN python3 -c "import compileall, sysconfig, re; compileall.compile_dir(sysconfig.get_path('stdlib'), quiet=2, rx=re.compile('/(site-packages|idlelib|tkinter|lib2to3|tests?)/'))"
COPY --from=build /opt/nccl-exporter /opt/nccl-exporter
ENV PATH=/opt/nccl-exporter/bin:/usr/local/bin:/usr/bin:/bin
# A Docker volume takes its owner from the folder that it is mounted on.
RUN install -d -o 65532 -m 0700 /var/lib/nccl-responder
# Group 0 is what lets a non-root user read the kubelet's logs.
USER 65532:0
EXPOSE 10128 10129
ENTRYPOINT ["nccl-exporter"]
