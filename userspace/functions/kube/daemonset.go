package kube

import (
	"context"
	"log/slog"
	"sync/atomic"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
)

// daemonSet follows the DaemonSet that runs the agent.
//
// By the time that an uninstalled agent gets its SIGTERM, its service account
// and roles are gone too, and it can ask nothing. But a watch is authorised
// only when it begins, so one that is already open still sees the deletion.
type daemonSet struct {
	path    string
	watch   *watcher
	deleted atomic.Bool
}

func watchDaemonSet(ctx context.Context, client *api, logger *slog.Logger, namespace, name string) *daemonSet {
	collection := "/apis/apps/v1/namespaces/" + namespace + "/daemonsets"
	d := &daemonSet{path: collection + "/" + name}
	d.watch = client.watch(ctx, logger, query{
		path:     collection,
		selector: fields.OneTermEqualSelector("metadata.name", name),
		item:     &metav1.PartialObjectMetadata{},
	}, func(object any, exists bool) {
		d.deleted.Store(!exists || object.(metav1.Object).GetDeletionTimestamp() != nil)
	})
	return d
}

// Uninstalled reports whether the agent's DaemonSet has been deleted, so that
// no agent will follow this one. In doubt it reports false, which keeps deny
// policies in force. The context given to Start must not have ended.
func (p *Pods) Uninstalled(ctx context.Context) bool {
	d := p.daemonSet
	if d == nil {
		return false
	}
	if d.deleted.Load() {
		return true
	}
	var now metav1.PartialObjectMetadata
	switch err := p.api.get(ctx, d.path, &now); {
	case err == nil:
		return now.DeletionTimestamp != nil
	case revoked(err):
		// A pod that is deleted by force loses its token as well, but then the
		// watch is still open, and has seen no deletion.
		return d.deleted.Load() || d.watch.informer.HasSynced() && revoked(d.watch.err())
	default:
		return apierrors.IsNotFound(err)
	}
}

func revoked(err error) bool { return apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err) }
