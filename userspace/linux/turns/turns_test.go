package turns

import (
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestAFunctionWithLittleWorkGoesBeforeAFlood(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	synctest.Test(t, func(t *testing.T) {
		var flood, neighbour Line
		var working sync.WaitGroup
		began := time.Now()
		for range 100 {
			working.Go(func() {
				defer flood.Take().End()
				time.Sleep(time.Millisecond)
			})
		}
		for range 10 {
			time.Sleep(2500 * time.Microsecond)
			asked := time.Now()
			neighbour.Take().End()
			if waited := time.Since(asked); waited > time.Millisecond {
				t.Errorf("the neighbour waited for %v", waited)
			}
		}
		working.Wait()
		if took := time.Since(began); took != 100*time.Millisecond {
			t.Errorf("100 turns of 1 ms took %v", took)
		}
	})
}

func TestEveryPauseEnds(t *testing.T) {
	if bell == nil {
		t.Fatal("there is no eventfd")
	}
	var pausing sync.WaitGroup
	for range 8 {
		pausing.Go(func() {
			for range 100 {
				Pause()
			}
		})
	}
	pausing.Wait()
}

func TestALongJobThatBreathesLetsASocketBeServed(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	var served atomic.Bool
	go func() {
		r.Read(make([]byte, 1))
		served.Store(true)
	}()
	time.Sleep(time.Millisecond) // the reader is in the poller now
	w.Close()
	for range 3 {
		for began := time.Now(); time.Since(began) < breathInterval; {
		}
		Breathe()
	}
	if !served.Load() {
		t.Error("the reader has not run")
	}
}
