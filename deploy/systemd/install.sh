#!/bin/sh
# Installs or upgrades nccl-exporter on this node from this checkout, and starts it. PYTHON names the interpreter.
set -eu
umask 022
checkout=$(cd "$(dirname "$0")/../.." && pwd)
prefix=/opt/nccl-exporter
python=${PYTHON:-python3}

fail() {
    echo "install.sh: $1" >&2
    exit 1
}

[ "$(id -u)" = 0 ] || fail "run it as root"
"$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
    fail "$python is not Python 3.11 or newer with venv: install one, and name it in PYTHON"

id nccl-exporter >/dev/null 2>&1 ||
    useradd --system --user-group --no-create-home --home-dir /nonexistent --shell /usr/sbin/nologin nccl-exporter
"$python" -m venv "$prefix"
"$prefix/bin/pip" install --quiet "$checkout"
runuser -u nccl-exporter -- "$prefix/bin/nccl-exporter" --version ||
    fail "the user nccl-exporter cannot run $python: name one outside /root in PYTHON, and remove $prefix/bin"
ln -sf "$prefix/bin/nccl-exporter" /usr/local/bin/nccl-exporter

"$prefix/bin/nccl-exporter" install-probe "$prefix/probe"
# Renamed into place: a task that finds no prolog, or half of one, fails.
install -m 0755 "$checkout/deploy/slurm/task-prolog.sh" "$prefix/task-prolog.sh.new"
mv "$prefix/task-prolog.sh.new" "$prefix/task-prolog.sh"

install -D -m 0644 "$checkout/deploy/systemd/nccl-exporter.service" /etc/systemd/system/nccl-exporter.service
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl enable nccl-exporter
    systemctl restart nccl-exporter
    echo "nccl-exporter is running. Check it with: sudo nccl-exporter doctor"
else
    echo "nccl-exporter is installed, but systemd is not running. In a node image: systemctl enable nccl-exporter"
fi
