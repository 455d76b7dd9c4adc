package policy

// KnativeLabel is on the pods of every Knative revision. Its value is the same for
// all revisions of a service: the name of their Configuration, which is the service's.
const KnativeLabel = "serving.knative.dev/configuration"

// isProxy reports whether a container only carries other containers' calls, which
// are charged where they are made. A selector takes it only by its name.
//
// Istio gives one name to its sidecars, ztunnel, waypoints and gateways.
func isProxy(container string, labels map[string]string) bool {
	switch container {
	case "istio-proxy", "linkerd-proxy":
		return true
	case "queue-proxy":
		return labels[KnativeLabel] != ""
	}
	return false
}
