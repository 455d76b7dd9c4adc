package store

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/valkey-io/valkey-go"
)

func TestADeadlineLeavesOutTheTimeInWhichItCouldNotRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for stall, want := range map[time.Duration]time.Duration{0: 200 * time.Millisecond, time.Minute: 190 * time.Millisecond} {
			wait := newDeadline(200 * time.Millisecond)
			time.Sleep(stall)
			synctest.Wait()
			began := time.Now()
			_, err := wait.await(make(chan valkey.ValkeyResult))
			if waited := time.Since(began); !errors.Is(err, errNoAnswer) || waited != want {
				t.Errorf("after a stall of %v: got %v after %v, want no answer after %v", stall, err, waited, want)
			}
			wait.stop()
		}
	})
}
