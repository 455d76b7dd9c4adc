package kube

import (
	"context"
	"encoding/json"
	"log/slog"
	"sync"
	"time"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
)

const (
	requestTimeout = 10 * time.Second
	// retryInterval paces the calls to an API server that is away. The
	// informer's own back-off grows to a minute, for which new pods would run
	// unguarded after the server has returned.
	retryInterval = 2 * time.Second
)

func loadConfig(kubeconfig string) (*rest.Config, error) {
	if kubeconfig == "" {
		return rest.InClusterConfig()
	}
	return clientcmd.BuildConfigFromFlags("", kubeconfig)
}

// api is a client of the API server.
type api struct {
	rest *rest.RESTClient
}

func newAPI(config *rest.Config) (*api, error) {
	config = rest.CopyConfig(config)
	config.UserAgent = component
	config.GroupVersion = &coreV1
	config.NegotiatedSerializer = serializer.NewCodecFactory(newScheme()).WithoutConversion()
	client, err := rest.RESTClientFor(config)
	if err != nil {
		return nil, err
	}
	return &api{client}, nil
}

// IsWatchListSemanticsUnSupported makes informers list and then watch, which
// every API server supports, and which costs little for one node's pods.
func (*api) IsWatchListSemanticsUnSupported() bool { return true }

func (a *api) get(ctx context.Context, path string, into any) error {
	body, err := a.rest.Get().AbsPath(path).Timeout(requestTimeout).DoRaw(ctx)
	if err != nil {
		return err
	}
	return json.Unmarshal(body, into)
}

func (a *api) create(ctx context.Context, path string, object any) error {
	body, err := json.Marshal(object)
	if err != nil {
		return err
	}
	return a.rest.Post().AbsPath(path).Timeout(requestTimeout).
		SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body).Do(ctx).Error()
}

// query names the objects to watch.
type query struct {
	path     string
	selector fields.Selector
	item     runtime.Object
}

// watcher is a running informer that knows whether it reaches the API server.
type watcher struct {
	store    cache.Store
	informer cache.Controller
	logger   *slog.Logger

	mu      sync.Mutex
	failure error
}

// watch calls handle, one call at a time, for each object that appears, changes or goes.
func (a *api) watch(ctx context.Context, logger *slog.Logger, q query, handle func(object any, exists bool)) *watcher {
	w := &watcher{logger: logger.With("resource", q.path)}
	request := func(opts metav1.ListOptions) *rest.Request {
		opts.FieldSelector = q.selector.String()
		return a.rest.Get().AbsPath(q.path).SpecificallyVersionedParams(&opts, metav1.ParameterCodec, metav1.SchemeGroupVersion)
	}
	source := &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) {
			return persist(ctx, w, func() (runtime.Object, error) { return request(opts).Do(ctx).Get() })
		},
		WatchFuncWithContext: func(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
			opts.Watch = true
			return persist(ctx, w, func() (watch.Interface, error) { return request(opts).Watch(ctx) })
		},
	}
	w.store, w.informer = cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.ToListWatcherWithWatchListSemantics(source, a),
		ObjectType:    q.item,
		Transform:     trim,
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc: func(object any) { handle(object, true) },
			UpdateFunc: func(old, object any) {
				// After a gap in the watch, a namesake looks like an update.
				if old.(metav1.Object).GetUID() != object.(metav1.Object).GetUID() {
					handle(old, false)
				}
				handle(object, true)
			},
			DeleteFunc: func(object any) {
				if missed, ok := object.(cache.DeletedFinalStateUnknown); ok {
					object = missed.Obj
				}
				handle(object, false)
			},
		},
	})
	// The informer would log every failure; note logs an outage once.
	go w.informer.RunWithContext(logr.NewContext(ctx, logr.Discard()))
	return w
}

// persist repeats call until the API server answers it.
func persist[T any](ctx context.Context, w *watcher, call func() (T, error)) (T, error) {
	for {
		result, err := call()
		if ctx.Err() != nil {
			return result, err
		}
		// A resource version that is too old or too new is the informer's to fix.
		if err == nil || apierrors.IsResourceExpired(err) || apierrors.IsGone(err) ||
			apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge) {
			w.note(nil)
			return result, err
		}
		w.note(err)
		select {
		case <-ctx.Done():
			return result, ctx.Err()
		case <-time.After(retryInterval):
		}
	}
}

// note logs the start and the end of an outage.
func (w *watcher) note(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case err != nil && w.failure == nil:
		w.logger.Warn("cannot watch the Kubernetes API; what is known stays in force", "error", err)
	case err == nil && w.failure != nil:
		w.logger.Info("watching the Kubernetes API again")
	}
	w.failure = err
}

func (w *watcher) err() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.failure
}
