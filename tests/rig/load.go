package rig

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// Load is steady, light traffic that checks every answer. Each of its clients
// takes a new trace, and expects exactly the budget and then one refusal, each
// on a new connection. So a failed, lost or twice-counted request fails the test.
type Load struct {
	t        testing.TB
	stop     context.CancelFunc
	clients  sync.WaitGroup
	requests atomic.Int64
}

// StartLoad starts one client for each function and URL. Their rule's local
// budget must be budget.
func StartLoad(t testing.TB, budget int, urls map[*Function][]string) *Load {
	ctx, stop := context.WithCancel(t.Context())
	l := &Load{t: t, stop: stop}
	for f, urls := range urls {
		for _, url := range urls {
			l.clients.Go(func() {
				for ctx.Err() == nil {
					if err := l.spend(f, url, budget); err != nil {
						t.Errorf("load from %s to %s: %v", f.Cgroup, url, err)
						return
					}
				}
			})
		}
	}
	t.Cleanup(func() { l.Stop() })
	return l
}

func (l *Load) spend(f *Function, url string, budget int) error {
	trace := NewTrace()
	for i := range budget + 1 {
		want := http.StatusOK
		if i == budget {
			want = http.StatusTooManyRequests
		}
		reply, err := f.TryGet(url, trace)
		if err != nil {
			return err
		}
		if reply.Status != want {
			return fmt.Errorf("request %d of a budget of %d: got %d %s", i+1, budget, reply.Status, reply.Body)
		}
		l.requests.Add(1)
		time.Sleep(Scale(5*time.Millisecond, 200*time.Millisecond)) // leaves the CPU to other tests
	}
	return nil
}

// AwaitProgress waits until some more requests have been answered.
func (l *Load) AwaitProgress() {
	l.t.Helper()
	goal := l.requests.Load() + 5
	Eventually(l.t, "the load makes progress", func() bool { return l.requests.Load() >= goal || l.t.Failed() })
}

// Stop lets each client finish its trace, and returns how many requests were answered.
func (l *Load) Stop() int {
	l.stop()
	l.clients.Wait()
	return int(l.requests.Load())
}
