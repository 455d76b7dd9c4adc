package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
)

const nodesPath = "/api/v1/nodes"

// RemoveTaint takes the taints with this key off the node, whenever it has one and
// ready returns nil. It goes on until ctx ends, because an autoscaler may put a
// start-up taint on a node after that has joined.
func (p *Pods) RemoveTaint(ctx context.Context, key string, ready func() error) {
	logger, changed := p.opts.Logger.With("taint", key), make(chan struct{}, 1)
	nodes := p.api.watch(ctx, p.opts.Logger, query{
		path:     nodesPath,
		selector: fields.OneTermEqualSelector("metadata.name", p.opts.NodeName),
		item:     &nodeObject{},
	}, func(any, bool) { signal(changed) })

	var retry <-chan time.Time
	for warned := false; ; {
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-retry:
		}
		retry = nil
		node, exists, _ := nodes.store.GetByKey(p.opts.NodeName) // a store in memory cannot fail
		if !exists {
			continue
		}
		patch := withoutTaint(node.(*nodeObject), key)
		if len(patch) == 0 {
			continue
		}
		if ready() != nil {
			retry = time.After(retryInterval)
			continue
		}
		err := p.api.patch(ctx, nodesPath+"/"+p.opts.NodeName, patch)
		if err == nil {
			logger.Info("removed the start-up taint")
		} else {
			retry = time.After(retryInterval)
			if !warned {
				logger.Warn("cannot remove the start-up taint; trying again", "error", err)
			}
		}
		warned = err != nil
	}
}

// An operation is one step of a JSON patch (RFC 6902).
type operation struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value string `json:"value,omitempty"`
}

// withoutTaint returns a patch that fails if the taints have moved, as they do
// while a node starts. It works from the end, so that no removal moves the next.
func withoutTaint(node *nodeObject, key string) (patch []operation) {
	for i, taint := range slices.Backward(node.Spec.Taints) {
		if taint.Key == key {
			path := fmt.Sprint("/spec/taints/", i)
			patch = append(patch, operation{"test", path + "/key", key}, operation{Op: "remove", Path: path})
		}
	}
	return patch
}

func (a *api) patch(ctx context.Context, path string, patch []operation) error {
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	return a.rest.Patch(types.JSONPatchType).AbsPath(path).Timeout(requestTimeout).Body(body).Do(ctx).Error()
}
