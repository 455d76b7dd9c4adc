#!/usr/bin/env bash
# Usage: cluster.sh cgroupfs|systemd COMMAND [ARG]...
#
# Starts a single-node Kubernetes cluster with that cgroup driver, and runs COMMAND
# with KUBECONFIG and K8S_SETUP set. The systemd set-up is like a node of kind in
# two more ways: it has the ptp CNI plugin in place of bridge, and no bpffs.
#
# The kubelet changes the whole machine, so this runs only under tests/vm/run.sh.
set -Eeuo pipefail

if [[ ! -d /run/vm/job ]]; then
	echo "cluster.sh runs only in the test VM: use make test-k8s" >&2
	exit 2
fi

export K8S_SETUP=$1
shift
case $K8S_SETUP in
cgroupfs) systemd=false plugin='"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true' ;;
systemd) systemd=true plugin='"type": "ptp"' ;;
*) echo "no set-up '$K8S_SETUP': choose cgroupfs or systemd" >&2 && exit 2 ;;
esac

dir=/run/k8s
node_ip=192.0.2.10
admission=()
export KUBECONFIG=$dir/kubeconfig
mkdir -p $dir/{log,cni,static}

prepare_machine() {
	# Idle Go programs set many short timers, and an emulated interrupt is dear.
	# All that starts from here lets its timers be 10 ms late.
	echo 10000000 >/proc/$$/timerslack_ns
	modprobe -a dummy br_netfilter nf_conntrack veth
	ip link add uplink type dummy
	ip address add $node_ip/24 dev uplink
	ip link set uplink up
	ip route add default via 192.0.2.1
	echo 1 >/proc/sys/net/ipv4/ip_forward
	mount --make-rshared /
	if $systemd; then
		umount /sys/fs/bpf
	fi
	for state in /var/lib/{kubelet,containerd,cni} /var/log; do
		mkdir -p "$state"
		mount -t tmpfs tmpfs "$state"
	done
}

write_configuration() {
	openssl ecparam -name prime256v1 -genkey -noout -out $dir/key.pem
	openssl req -x509 -key $dir/key.pem -subj /CN=kubernetes -out $dir/cert.pem \
		-addext "subjectAltName=IP:127.0.0.1,IP:$node_ip,IP:10.96.0.1"
	# The cluster's own parts are all administrators. The agent gets only what the chart gives it.
	token=$(openssl rand -hex 16)
	echo "$token,admin,admin,system:masters" >$dir/tokens.csv
	install -m 600 /dev/stdin "$KUBECONFIG" <<-END
		apiVersion: v1
		kind: Config
		clusters: [{name: vm, cluster: {server: "https://127.0.0.1:6443", certificate-authority: $dir/cert.pem}}]
		users: [{name: admin, user: {token: "$token"}}]
		contexts: [{name: vm, context: {cluster: vm, user: admin}}]
		current-context: vm
	END
	cat >$dir/cni/pods.conflist <<-END
		{"cniVersion": "1.0.0", "name": "pods", "plugins": [{$plugin,
		  "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
	END
	cat >$dir/containerd.toml <<-END
		version = 2
		[plugins."io.containerd.grpc.v1.cri"]
		sandbox_image = "localhost/pause:devel"
		disable_apparmor = true
		[plugins."io.containerd.grpc.v1.cri".cni]
		bin_dir = "/usr/lib/cni"
		conf_dir = "$dir/cni"
		[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
		runtime_type = "io.containerd.runc.v2"
		options = {SystemdCgroup = $systemd}
	END
	# As on GKE, a critical pod needs a quota. The plain manifest, for kube-system, has none.
	cat >$dir/admission.yaml <<-END
		apiVersion: apiserver.config.k8s.io/v1
		kind: AdmissionConfiguration
		plugins:
		- name: ResourceQuota
		  configuration:
		    apiVersion: apiserver.config.k8s.io/v1
		    kind: ResourceQuotaConfiguration
		    limitedResources:
		    - resource: pods
		      matchScopes: [{scopeName: PriorityClass, operator: In, values: [system-node-critical]}]
	END
	$systemd || admission=(--admission-control-config-file "$dir/admission.yaml")
	cat >$dir/kubelet.yaml <<-END
		apiVersion: kubelet.config.k8s.io/v1beta1
		kind: KubeletConfiguration
		authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
		authorization: {mode: AlwaysAllow}
		tlsCertFile: $dir/cert.pem
		tlsPrivateKeyFile: $dir/key.pem
		cgroupDriver: $K8S_SETUP
		staticPodPath: $dir/static
		resolvConf: ""
		clusterDNS: [10.96.0.10] # nothing answers there, but without one every pod gets warnings
		localStorageCapacityIsolation: false
		evictionHard: {memory.available: 10Mi}
		imageGCHighThresholdPercent: 100
		runtimeRequestTimeout: 10m
	END
}

# start PROGRAM [ARG]... runs a part of the cluster. Collecting less garbage
# leaves more of an emulated processor to the rest.
start() {
	GOGC=400 "$@" >"$dir/log/$1.log" 2>&1 &
	echo $! >"$dir/$1.pid"
}

await_api() {
	until curl -sf --cacert $dir/cert.pem -H "Authorization: Bearer $token" -o /dev/null "https://127.0.0.1:6443$1"; do
		if ((SECONDS > 900)) || ! kill -0 "$(<$dir/kube-apiserver.pid)"; then
			echo "the API server never served $1" >&2
			return 1
		fi
		sleep 3
	done
}

show_logs() {
	tail -n 25 $dir/log/*.log | cut -c -400
}

trap show_logs ERR
prepare_machine
write_configuration
start containerd --config $dir/containerd.toml
start etcd --data-dir $dir/etcd --heartbeat-interval 500 --election-timeout 2500
# The feature gates here and below are those that flood the logs on etcd 3.4.
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $node_ip \
	--service-cluster-ip-range 10.96.0.0/24 --tls-cert-file $dir/cert.pem --tls-private-key-file $dir/key.pem \
	--service-account-issuer https://kubernetes.default.svc --service-account-key-file $dir/key.pem \
	--service-account-signing-key-file $dir/key.pem --token-auth-file $dir/tokens.csv --authorization-mode RBAC \
	--allow-privileged --disable-admission-plugins TaintNodesByCondition --kubelet-preferred-address-types InternalIP \
	--etcd-count-metric-poll-period 0 --etcd-db-metric-poll-interval 0 "${admission[@]}" \
	--enable-priority-and-fairness=false --feature-gates SizeBasedListCostEstimate=false,DetectCacheInconsistency=false
await_api /readyz
echo "the API server is up after $SECONDS s"

start kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
	--root-ca-file $dir/cert.pem --feature-gates WatchListClient=false \
	--controllers daemonset,deployment,replicaset,job,endpointslice,garbagecollector,serviceaccount,resourcequota,root-ca-cert-publisher
start kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
start kubelet --kubeconfig "$KUBECONFIG" --config $dir/kubelet.yaml --node-ip $node_ip --housekeeping-interval 60s
start kube-proxy --kubeconfig "$KUBECONFIG" --cluster-cidr 10.244.0.0/24 --conntrack-max-per-core 0
await_api "/api/v1/nodes/$HOSTNAME"
await_api /api/v1/namespaces/default/serviceaccounts/default
echo "the node has joined after $SECONDS s"

"$@"
