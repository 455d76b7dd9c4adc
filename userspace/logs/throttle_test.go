package logs

import (
	"strconv"
	"testing"
	"testing/synctest"
	"time"
)

func TestKeysHaveBucketsOfTheirOwn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		th := NewThrottle(1, 2)
		for i, want := range []bool{true, true, false} {
			if empty, got := th.Empty("a"), th.Allow("a"); got != want || empty == want {
				t.Errorf("event %d: empty %v, allowed %v", i, empty, got)
			}
		}
		if !th.Allow("b") {
			t.Error("a spent b's tokens")
		}
		time.Sleep(time.Second)
		if !th.Allow("a") || th.Allow("a") {
			t.Error("want exactly one new token after a second")
		}
	})
}

func TestOnlyFullBucketsAreDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		th := NewThrottle(1, 1)
		for i := range 10 * minPrune {
			time.Sleep(time.Second)
			th.Allow("busy")
			th.Allow(strconv.Itoa(i))
			if th.Allow("busy") {
				t.Fatal("an empty bucket was forgotten")
			}
		}
		if n := len(th.buckets); n > minPrune {
			t.Errorf("%d buckets are kept", n)
		}
	})
}
