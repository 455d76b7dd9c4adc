package doctor

import (
	"fmt"
	"slices"

	"egress-guard/loader"
	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/linux/sockets"
)

func checkCgroupHooks(options Options) Finding {
	root, err := cgroups.Root(options.CgroupRoot)
	if err != nil {
		return Finding{Result: Skipped, Detail: "needs cgroup v2"}
	}
	if err := loader.CheckCgroupHooks(root); err != nil {
		return failed(err)
	}
	if names := loader.Balancers(root); len(names) > 0 {
		return ok("%s may change addresses in connect(); skip and only apply to what a function dialled", some(names))
	}
	return ok("no other program keeps ours out")
}

func checkInterfaces(namespaces []namespace) Finding {
	for _, n := range namespaces {
		if n.trouble != "" {
			finding := failed(fmt.Errorf("%s: %s", n.locate("the agent has trouble"), n.trouble))
			finding.Result = Warn // it runs all the same
			return finding
		}
	}
	found, err := survey(namespaces, loader.ForeignTC)
	switch {
	case err != nil:
		return Finding{Result: Warn, Detail: err.Error(), Fix: "look at them with 'bpftool net'"}
	case len(found) > 0:
		return ok("shared with %s; the agent keeps its own first, or status says that it cannot", some(found))
	}
	return ok("no other program filters what leaves")
}

// meshPorts are where the meshes' proxies take a pod's outbound calls.
var meshPorts = map[uint16]string{15001: "Istio", 4140: "Linkerd"}

func checkMeshes(namespaces []namespace) Finding {
	found, _ := survey(namespaces, func() (meshes []string, _ error) { // checkDiagnostics reports the error
		listeners, err := sockets.TCP(sockets.Listening)
		for _, listener := range listeners {
			if mesh := meshPorts[listener.Local.Port()]; mesh != "" && !slices.Contains(meshes, mesh) {
				meshes = append(meshes, mesh)
			}
		}
		return meshes, err
	})
	if len(found) == 0 {
		return ok("none found")
	}
	return ok("%s; calls are charged before they reach its proxy", some(found))
}
