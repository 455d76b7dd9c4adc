package rush

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// A watch follows a gauge, and records when each rush begins and ends.
type watch struct {
	*Gauge
	t *testing.T

	mu  sync.Mutex
	set []bool
}

func follow(ctx context.Context, t *testing.T) *watch {
	w := &watch{Gauge: NewGauge(), t: t}
	go func() {
		_ = w.Follow(ctx, func() (func() error, error) {
			w.record(true)
			return func() error { w.record(false); return nil }, nil
		})
	}()
	return w
}

func (w *watch) record(rush bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.set = append(w.set, rush)
}

func (w *watch) request(perSecond int, seconds int) {
	for range perSecond * seconds {
		time.Sleep(time.Second / time.Duration(perSecond))
		w.Count()
	}
}

func (w *watch) want(set ...bool) {
	w.t.Helper()
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	if !slices.Equal(w.set, set) {
		w.t.Fatalf("the rushes were %v, want %v", w.set, set)
	}
}

func TestARushLastsAsLongAsTheRequestsPourIn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		w := follow(ctx, t)
		w.request(5000, 3)
		w.want()
		w.request(5300, 4)
		w.want(true)
		w.request(5000, 2)
		w.request(10, 1)
		w.want(true, false)

		w.request(5300, 1)
		stop()
		w.want(true, false, true, false)
	})
}

func TestAFailureIsUndoneAndEndsTheFollowing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, refused := NewGauge(), errors.New("refused")
		for range 10 * rushRequests {
			g.Count()
		}
		undone := false
		err := g.Follow(t.Context(), func() (func() error, error) {
			return func() error { undone = true; return nil }, refused
		})
		if !errors.Is(err, refused) || !undone {
			t.Errorf("got %v, and undone is %t", err, undone)
		}
	})
}
