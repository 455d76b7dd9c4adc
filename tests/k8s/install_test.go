//go:build k8s

package k8s

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Each set-up of cluster.sh installs the agent in its own way.
var (
	setup          = os.Getenv("K8S_SETUP")
	plainManifest  = setup == "systemd"
	agentNamespace = map[bool]string{true: "kube-system", false: "guard"}[plainManifest]
)

const (
	chart    = "../../deploy/helm"
	manifest = "../../deploy/egress-guard.yaml"

	nodePath     = "/api/v1/nodes/vm"
	startupTaint = "example.com/unguarded"
	otherTaint   = `{"key":"other","effect":"PreferNoSchedule"}`
)

// installChart installs where a critical pod needs a quota, on a node that is tainted
// as a new one would be. The Jobs come first, and fail if they start unguarded.
func installChart(c cluster) {
	c.patch(nodePath, `{"spec":{"taints":[{"key":"`+startupTaint+`","effect":"NoSchedule"},`+otherTaint+`]}}`)
	c.create("jobs.yaml")
	c.await("the Jobs' pods that wait for the taint", "2", func() string {
		return fmt.Sprint(strings.Count(fmt.Sprint(c.pods("job-name")), "untolerated taint"))
	})
	c.run("helm install egress-guard " + chart + " --namespace guard --disable-openapi-validation --values policies.yaml --set startupTaint=" + startupTaint)
	c.pod(agentSelector)
	c.await("the node's taints", "[{other}]", func() string {
		var node struct {
			Spec struct{ Taints []struct{ Key string } }
		}
		c.get(nodePath, &node)
		return fmt.Sprint(node.Spec.Taints)
	})
}

// applyManifest installs on a node that has no bpffs, and then fills the ConfigMap.
func applyManifest(c cluster) {
	hasBPFFS := func() string {
		var stat unix.Statfs_t
		c.check(unix.Statfs("/sys/fs/bpf", &stat))
		return fmt.Sprint(stat.Type == unix.BPF_FS_MAGIC)
	}
	c.expect("the node has a bpffs at first", hasBPFFS(), "false")
	c.run("kubectl apply --validate=false --filename " + manifest)
	c.pod(agentSelector)
	c.expect("the node has a bpffs", hasBPFFS(), "true")
	ping := c.pod("app=ping")
	calls := func() string { return ping.calls(12, freeService, newTrace()) }
	c.expect("with no policy", calls(), unguarded)

	var values struct{ Policies map[string]json.RawMessage }
	c.readYAML("policies.yaml", &values)
	files := map[string]string{}
	for name, policy := range values.Policies {
		files[name+".json"] = string(policy)
	}
	c.setPolicies(files, guarded, calls)
	c.create("jobs.yaml")
}

func helmUpgradeAddsAPolicy(c cluster) {
	agent, free := c.pod(agentSelector), c.pod("app=free")
	c.run("helm upgrade egress-guard "+chart+" --namespace guard --disable-openapi-validation --reuse-values --set-json",
		`policies.added={"pods":{"namespace":"shop","labels":{"app":"free"}},"rules":[{"matches":"^http:","ttl":"1h","budget":{"local":10,"global":5}}]}`)
	c.awaitPolicies(guarded, func() string { return free.calls(12, "http://"+pingService+"/ok", newTrace()) })
	now := c.pod(agentSelector)
	c.expect("the agent and its restarts", fmt.Sprint(now.Name, now.Status.ContainerStatuses), agent.Name+"[{0}]")
}

func uninstall(c cluster) {
	if plainManifest {
		c.run("kubectl delete --wait=false --filename " + manifest)
	} else {
		c.run("helm uninstall egress-guard --namespace guard")
	}
}

func agentOnlyRemovesTaint(c cluster) {
	const allowed, notOwn, notTaint = "", "only its own node", "only remove the taint"
	for _, try := range []struct{ from, patch, want string }{
		{"vm", `{"spec":{"taints":[` + otherTaint + `]}}`, allowed},
		{"elsewhere", `{"spec":{"taints":[` + otherTaint + `]}}`, notOwn},
		{"vm", `{"spec":{"taints":null}}`, notTaint},
		{"vm", `{"spec":{"taints":[` + otherTaint + `,{"key":"` + startupTaint + `","effect":"NoSchedule"}]}}`, notTaint},
		{"vm", `{"spec":{"unschedulable":true}}`, notTaint},
		{"vm", `{"metadata":{"labels":{"pool":"secrets"}}}`, notTaint},
	} {
		got := c.send(http.MethodPatch, nodePath+"?dryRun=All", try.patch,
			"Impersonate-User", "system:serviceaccount:guard:egress-guard",
			"Impersonate-Extra-authentication.kubernetes.io%2fnode-name", try.from)
		if (got == allowed) != (try.want == allowed) || !strings.Contains(got, try.want) {
			c.Errorf("%s from the agent of %s: got %q, want %q", try.patch, try.from, got, try.want)
		}
	}
}
