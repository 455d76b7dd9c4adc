package kube

import (
	"context"
	"fmt"
	"regexp"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// ownNetworkStack matches the runtimes whose pods make no sockets in the
// node's kernel: gVisor and Kata Containers.
var ownNetworkStack = regexp.MustCompile(`runsc|gvisor|kata`)

// sandboxReason tells why the pod's runtime cannot be guarded, or is "". The
// caller holds p.mu.
func (p *Pods) sandboxReason(pod *pod) string {
	handler, ok := p.handlers[pod.RuntimeClass]
	if !ok {
		handler = pod.RuntimeClass // usually named after its handler
	}
	if !ownNetworkStack.MatchString(handler) {
		return ""
	}
	return fmt.Sprintf("its runtime, %s, has a network stack of its own", handler)
}

// resolveRuntimeClasses looks up the handlers of the classes that pods use.
func (p *Pods) resolveRuntimeClasses(ctx context.Context) {
	unknown := map[string]bool{}
	p.mu.Lock()
	for _, pod := range p.pods {
		if _, ok := p.handlers[pod.RuntimeClass]; !ok && pod.RuntimeClass != "" {
			unknown[pod.RuntimeClass] = true
		}
	}
	p.mu.Unlock()

	for name := range unknown {
		class := struct {
			Handler string `json:"handler"`
		}{name}
		if err := p.api.get(ctx, "/apis/node.k8s.io/v1/runtimeclasses/"+name, &class); err != nil && !apierrors.IsNotFound(err) {
			p.opts.Logger.Debug("cannot read a RuntimeClass", "name", name, "error", err)
			continue
		}
		p.mu.Lock()
		p.handlers[name] = class.Handler
		for uid, pod := range p.pods {
			if pod.RuntimeClass == name {
				p.podChanged(uid)
			}
		}
		p.mu.Unlock()
	}
}
