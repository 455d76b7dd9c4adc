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

// A watch follows a gauge, and records what it sets.
type watch struct {
	*Gauge
	t *testing.T

	mu  sync.Mutex
	set []bool
}

func follow(ctx context.Context, t *testing.T) *watch {
	w := &watch{Gauge: NewGauge(), t: t}
	go func() {
		_ = w.Follow(ctx, func(rush bool) error {
			w.mu.Lock()
			defer w.mu.Unlock()
			w.set = append(w.set, rush)
			return nil
		})
	}()
	return w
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
		w.t.Fatalf("it has set %v, want %v", w.set, set)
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

func TestAFailureEndsTheFollowingButNotTheCounting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, refused := NewGauge(), errors.New("refused")
		for range 10 * rushRequests {
			g.Count()
		}
		if err := g.Follow(t.Context(), func(bool) error { return refused }); !errors.Is(err, refused) {
			t.Errorf("got %v", err)
		}
	})
}
