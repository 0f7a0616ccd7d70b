# The exporter, its responder, Prometheus, Alertmanager and Grafana on one machine. From the repository's root:
#   TRAINING_LOGS=/path/to/logs docker compose -f deploy/compose/compose.yaml -f deploy/compose/gpus.yaml up -d
# Leave out gpus.yaml where there is no NVIDIA container toolkit. Every port is published on loopback only.
name: nccl-exporter

services:
  # Makes the token that guards stacks and incidents, once. Only the services that mount its volume can read it.
  token:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    entrypoint: [sh, -ec]
    command:
      - test -s token || { head -c 33 /dev/urandom | base64 >new; chmod 0444 new; mv new token; }
    working_dir: /etc/nccl-exporter
    user: "0:0"
    cap_drop: [ALL]
    network_mode: none
    volumes:
      - token:/etc/nccl-exporter

  exporter:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command: ["--logs=${TRAINING_LOGS:?set TRAINING_LOGS to the absolute path of the folder with your jobs' logs}"]
    environment:
      NCCL_EXPORTER_PATH_SYSFS: /host/sys
      # The image has no squeue.
      NCCL_EXPORTER_COLLECTOR_SLURM: "false"
    depends_on: &token
      token: {condition: service_completed_successfully}
    restart: unless-stopped
    # What it takes to find the host's ranks and read them, and to go by the host's name.
    pid: host
    uts: host
    user: "0:0"
    cap_drop: [ALL]
    cap_add: [SYS_PTRACE, DAC_READ_SEARCH]
    # Docker's AppArmor profile forbids reading processes outside the container.
    security_opt: ["apparmor=unconfined", "no-new-privileges=true"]
    read_only: true
    volumes:
      - ${TRAINING_LOGS}:${TRAINING_LOGS}:ro
      # Holds the file that makes it let go of the GPUs for a reset.
      - /run/nccl-exporter:/run/nccl-exporter:ro
      # A container's own sysfs has no counters for RDMA ports.
      - /sys:/host/sys:ro
      - token:/etc/nccl-exporter:ro
    ports: ["127.0.0.1:10128:10128"]

  responder:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command:
      - respond
      - --prometheus=http://prometheus:9090
      - --storage.path=/var/lib/nccl-responder
      - --web.listen-address=:10129
    depends_on: *token
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges=true"]
    read_only: true
    volumes:
      - responder:/var/lib/nccl-responder
      - token:/etc/nccl-exporter:ro
    ports: ["127.0.0.1:10129:10129"]

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus:/etc/prometheus/rules:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    image: docker.io/prom/alertmanager:v0.28.1
    depends_on: *token
    restart: unless-stopped
    volumes:
      - ./alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager
      - token:/etc/nccl-exporter:ro
    ports: ["127.0.0.1:9093:9093"]

  grafana:
    image: docker.io/grafana/grafana:12.3.0
    restart: unless-stopped
    environment:
      # Anyone who reaches the port may look. There is no account, so there is no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/nccl-exporter/nccl-fleet.json
    volumes:
      - ../../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../../grafana/dashboards:/etc/grafana/dashboards/nccl-exporter:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  prometheus:
  alertmanager:
  responder:
  token:
