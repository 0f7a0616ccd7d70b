#!/bin/sh
# Installs or upgrades nccl-exporter on this node from this checkout, and starts it. PYTHON names the interpreter.
# `install.sh responder` sets up the responder in place of the daemon.
set -eu
umask 022
checkout=$(cd "$(dirname "$0")/../.." && pwd)
prefix=/opt/nccl-exporter
python=${PYTHON:-python3}
service=nccl-${1:-exporter}

fail() {
    echo "install.sh: $1" >&2
    exit 1
}

[ -f "$checkout/deploy/systemd/$service.service" ] || fail "its one argument may be: responder"
[ "$(id -u)" = 0 ] || fail "run it as root"
"$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
    fail "$python is not Python 3.11 or newer with venv: install one, and name it in PYTHON"

id "$service" >/dev/null 2>&1 ||
    useradd --system --user-group --no-create-home --home-dir /nonexistent --shell /usr/sbin/nologin "$service"
"$python" -m venv "$prefix"
"$prefix/bin/pip" install --quiet "$checkout"
runuser -u "$service" -- "$prefix/bin/nccl-exporter" --version ||
    fail "the user $service cannot run $python: name one outside /root in PYTHON, and remove $prefix/bin"
ln -sf "$prefix/bin/nccl-exporter" /usr/local/bin/nccl-exporter

# The token that guards stacks. Root and this group may read it, and an upgrade keeps it.
token=/etc/nccl-exporter/token
getent group nccl-evidence >/dev/null || groupadd --system nccl-evidence
usermod --append --groups nccl-evidence "$service"
if [ ! -s $token ]; then
    install -D -m 0600 /dev/null $token.new
    "$python" "$checkout/deploy/systemd/make-token.py" >$token.new
    mv $token.new $token
fi
chown root:nccl-evidence $token
chmod 0640 $token

"$prefix/bin/nccl-exporter" install-probe "$prefix/probe"
# Renamed into place: a task that finds no prolog, or half of one, fails.
install -m 0755 "$checkout/deploy/slurm/task-prolog.sh" "$prefix/task-prolog.sh.new"
mv "$prefix/task-prolog.sh.new" "$prefix/task-prolog.sh"

install -D -m 0644 "$checkout/deploy/systemd/$service.service" "/etc/systemd/system/$service.service"
next="Check it with: sudo nccl-exporter doctor"
if [ "$service" = nccl-responder ]; then
    settings=/etc/default/nccl-responder
    [ -e $settings ] || echo NCCL_RESPONDER_PROMETHEUS=http://127.0.0.1:9090 >$settings
    next="Its settings are in $settings."
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl enable "$service"
    systemctl restart "$service"
    echo "$service is running. $next"
else
    echo "$service is installed, but systemd is not running. In a node image: systemctl enable $service"
fi
