#!/bin/bash
# A one-node Kubernetes. It must be PID 1 of private network, mount and PID namespaces (see cluster.py):
# its kubelet takes anonymous requests. Usage: node.sh STATE CGROUP IMAGE.tar...
set -eu
[ $$ = 1 ] || { echo "not in a PID namespace of its own" >&2; exit 1; }
state=$1 cgroup=$2
shift 2
node_ip=192.0.2.1 service_ip=198.51.100.1
cd "$state"
mkdir cni data
unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY
for folder in /run /var/log; do mount -t tmpfs -o mode=0755 none $folder; done
mount --bind data /var/lib

# The kubelet would rewrite machine-wide settings: show it private copies that hold the values it wants.
for folder in /proc/sys/vm /proc/sys/kernel; do mount --bind -o ro $folder $folder; done
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
    copy=/run/${setting//[\/=]/_}
    echo "${setting#*=}" >"$copy"
    mount --bind "$copy" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

# With no kube-proxy, pods reach the API server because the node itself has the Service's address.
ip link set lo up
ip link add node0 type bridge
ip addr add $node_ip/32 dev node0
ip addr add $service_ip/32 dev node0
ip link set node0 up

openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -days 1 -subj /CN=test \
    -addext "subjectAltName=IP:127.0.0.1,IP:$service_ip" 2>/dev/null
token=$(openssl rand -hex 16)
echo "$token,admin,1,system:masters" >tokens.csv
kubectl config set-cluster test --server=https://127.0.0.1 --certificate-authority="$state/tls.crt"
kubectl config set-credentials admin --token="$token"
kubectl config set-context test --cluster=test --user=admin
kubectl config use-context test

await() {
    for _ in $(seq 360); do "$@" >/dev/null 2>&1 && return; sleep .5; done
    echo "timed out: $*" >&2
    exit 1
}

etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    --listen-peer-urls http://127.0.0.1:2380 >etcd.log 2>&1 &
# A test may kill the API server; it stays down while the file api-down exists.
while true; do
    [ -e api-down ] || exec kube-apiserver --etcd-servers=http://127.0.0.1:2379 --secure-port=443 \
        --advertise-address=$node_ip --tls-cert-file=tls.crt --tls-private-key-file=tls.key \
        --token-auth-file=tokens.csv --authorization-mode=RBAC --allow-privileged \
        --service-account-issuer=https://test.invalid --service-account-key-file=tls.crt \
        --service-account-signing-key-file=tls.key --service-cluster-ip-range=198.51.100.0/24 \
        --kubelet-preferred-address-types=InternalIP --feature-gates=MutatingAdmissionPolicy=true \
        --runtime-config=admissionregistration.k8s.io/v1beta1=true >>api.log 2>&1 &
    echo $! >api.pid
    wait $! || true
    sleep .5
done &

cat >cni/test.conflist <<END
{"cniVersion": "0.4.0", "name": "test", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
 "ipam": {"type": "host-local", "subnet": "203.0.113.0/24"}}]}
END
cat >containerd.toml <<END
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "$state/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "$state/cni"
END
containerd -c containerd.toml >containerd.log 2>&1 &
await ctr version
for image in "$@"; do ctr -n k8s.io images import "$image"; done

await kubectl get --raw /readyz
kube-controller-manager --kubeconfig="$KUBECONFIG" --secure-port=0 --leader-elect=false --root-ca-file=tls.crt \
    --flex-volume-plugin-dir="$state/flex" --service-account-private-key-file=tls.key >controllers.log 2>&1 &
kube-scheduler --kubeconfig="$KUBECONFIG" --secure-port=0 --leader-elect=false >scheduler.log 2>&1 &

# Pods get cgroups of their own, as on a real node: that is how the exporter tells whose a process is.
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: $node_ip
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
cgroupRoot: /$cgroup
enforceNodeAllocatable: []
failSwapOn: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
resolvConf: ""
volumePluginDir: $state/flex
evictionHard: {memory.available: 50Mi}
imageGCHighThresholdPercent: 100
containerLogMaxSize: 256Ki
containerLogMonitorInterval: 3s
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
END
kubelet --config=kubelet.yaml --kubeconfig="$KUBECONFIG" --hostname-override=node1 --node-ip=$node_ip \
    --node-labels=nvidia.com/gpu.present=true >kubelet.log 2>&1 &
await kubectl wait --for=condition=Ready node/node1 --timeout=1s
await kubectl get serviceaccount default
touch ready
wait
