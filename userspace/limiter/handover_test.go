package limiter

import (
	"bytes"
	"encoding/gob"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// handOver has next take over from old, and returns the function that parts them.
func handOver(t interface{ Fatal(...any) }, old, next *Table) (part func()) {
	from, to := net.Pipe()
	done := make(chan error, 1)
	go func() { done <- old.HandOver(from) }()
	if err := next.TakeOver(to); err != nil {
		t.Fatal(err)
	}
	return func() {
		to.Close()
		if err := <-done; err != nil {
			t.Fatal(err)
		}
	}
}

func TestHandOverIsExactUnderLoad(t *testing.T) {
	const limit = 5000
	hot := nth("a", 1)
	hot.Limits.Local, hot.Counter.TTL = limit, time.Hour
	var admitted atomic.Int64
	var group sync.WaitGroup
	spend := func(table *Table) {
		for range 4 {
			group.Go(func() {
				for table.Charge(hot).Allowed {
					admitted.Add(1)
					time.Sleep(time.Millisecond)
				}
			})
		}
	}
	synctest.Test(t, func(t *testing.T) {
		old, next := NewTable(DefaultMaxTraces), NewTable(DefaultMaxTraces)
		fill(old, "b", 2, 3*parcelLen)
		spend(old)
		from, to := net.Pipe()
		go func() { _ = old.HandOver(from) }()
		time.Sleep(time.Second / 2) // these charges reach next in the journal
		journalled := admitted.Load()
		if err := next.TakeOver(to); err != nil {
			t.Fatal(err)
		}
		spend(next)
		group.Wait()
		to.Close()

		if journalled == 0 || journalled >= limit {
			t.Errorf("%d were admitted before the switch", journalled)
		}
		equal(t, "admitted by both", admitted.Load(), limit)
		equal(t, "spent traces admitted again", fill(next, "b", 2, 3*parcelLen), 0)
	})
}

func TestAChargeThatWaitsForRoomSeesAHandOverBegin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old, next := NewTable(40_000), NewTable(DefaultMaxTraces)
		fill(old, "filler", 1, 29_000)
		for i := range 8000 {
			c := nth("neighbour", 100_001+i)
			c.Counter.TTL = time.Second
			old.Charge(c)
		}
		time.Sleep(time.Second) // the filler has room again once these are removed

		admitted := make(chan int, 1)
		go func() { admitted <- fill(old, "filler", 30_001, 1) }()
		synctest.Wait()
		equal(t, "charges that ended before the hand-over", len(admitted), 0)
		defer handOver(t, old, next)()

		equal(t, "admitted by both", <-admitted+fill(next, "filler", 30_001, 1), 1)
	})
}

func TestOldTableGoesOnWhenItsSuccessorDies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old, next := NewTable(10), NewTable(10)
		part := handOver(t, old, next)
		equal(t, "admitted through the successor", fill(old, "a", 1, 1), 1)
		equal(t, "admitted by the successor itself", fill(next, "a", 1, 1), 0)
		part()
		equal(t, "admitted afterwards", fill(old, "a", 1, 2), 1)
		handOver(t, old, NewTable(10))()
	})
}

func TestSilentSuccessorHarmsNothing(t *testing.T) {
	for name, listen := range map[string]func(net.Conn){
		"never reads":   func(net.Conn) {},
		"never answers": func(c net.Conn) { _, _ = io.Copy(io.Discard, c) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				old := NewTable(10)
				from, to := net.Pipe()
				done := make(chan error)
				go func() { done <- old.HandOver(from) }()
				go listen(to)
				synctest.Wait()
				start := time.Now()
				equal(t, "admitted", fill(old, "a", 1, 3)+fill(old, "a", 1, 3), 3)
				if took := time.Since(start); took > handOverTimeout {
					t.Errorf("charges waited for %v", took)
				}
				<-done
			})
		})
	}
}

func TestTheCountsMayTakeAsLongAsBothTablesArePatient(t *testing.T) {
	const patience = time.Minute
	for _, delays := range [][2]time.Duration{{patience - 1, 0}, {0, patience - 1}} {
		synctest.Test(t, func(t *testing.T) {
			old, next := NewTable(10), NewTable(10)
			old.SetPatience(patience)
			next.SetPatience(patience)
			from, to := net.Pipe()
			defer to.Close()
			time.AfterFunc(delays[0], func() { _ = old.HandOver(from) })
			time.Sleep(delays[1])
			if err := next.TakeOver(to); err != nil {
				t.Errorf("with the two tables late by %v: %v", delays, err)
			}
		})
	}
}

func takeOverFrom(table *Table, stream []byte) error {
	from, to := net.Pipe()
	go func() {
		_, _ = from.Write(stream)
		from.Close()
	}()
	return table.TakeOver(to)
}

// The fixture is what the first release sends after one charge of nth("a", 1),
// one untraced one of "b" under a global budget of 1, and, in its journal, one
// of nth("a", 2), all at the start of synctest's clock. Never rewrite it.
func TestTakeOverFromVersion1(t *testing.T) {
	stream, err := os.ReadFile("testdata/handover-v1.gob")
	if err != nil {
		t.Fatal(err)
	}
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(20 * time.Second)
		table := NewTable(10)
		if err := takeOverFrom(table, stream); err != nil {
			t.Fatal(err)
		}
		untraced := nth("b", 0)
		untraced.Limits.Global = 1
		for _, c := range []Charge{nth("a", 1), nth("a", 2), untraced} {
			equal(t, "wait", table.Charge(c).RetryAfter, 40*time.Second)
		}
		if takeOverFrom(NewTable(10), stream[:len(stream)-1]) == nil {
			t.Error("a stream that was cut short was accepted")
		}
	})
}

func TestTakeOverRefusesAnUnknownVersion(t *testing.T) {
	var stream bytes.Buffer
	if err := gob.NewEncoder(&stream).Encode(greeting{Version: 99}); err != nil {
		t.Fatal(err)
	}
	if err := takeOverFrom(NewTable(10), stream.Bytes()); err == nil || !strings.Contains(err.Error(), "version 99") {
		t.Errorf("got %v, want an error that names the version", err)
	}
}
