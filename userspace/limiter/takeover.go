package limiter

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"net"
	"time"
)

// TakeOver reads the counts that HandOver sends on conn, and returns once they
// are in. It then decides the old table's charges in the background until conn
// ends. The table must not be charged before TakeOver returns. On an error,
// conn is closed and the table keeps the counts that did arrive.
func (t *Table) TakeOver(conn net.Conn) error {
	decoder := gob.NewDecoder(conn)
	if err := t.receiveCounts(conn, decoder); err != nil {
		conn.Close()
		return fmt.Errorf("take over counts: %w", err)
	}
	go func() {
		defer conn.Close()
		for encoder := gob.NewEncoder(conn); ; {
			var r request
			if decoder.Decode(&r) != nil || encoder.Encode(t.Settle(r.Charge, r.Shared)) != nil {
				return
			}
		}
	}()
	return nil
}

func (t *Table) receiveCounts(conn net.Conn, decoder *gob.Decoder) error {
	receive := func(message any) error {
		// This fails only on a closed conn, of which a read cannot hang.
		_ = conn.SetReadDeadline(time.Now().Add(t.patience))
		err := decoder.Decode(message)
		if errors.Is(err, io.EOF) {
			return io.ErrUnexpectedEOF
		}
		return err
	}
	var hello greeting
	if err := receive(&hello); err != nil {
		return err
	}
	if hello.Version != handOverVersion {
		return fmt.Errorf("the running agent sends version %d, and this one reads version %d: stop it first", hello.Version, handOverVersion)
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	if t.traces.len > 0 || len(t.accounts) > 0 {
		return errors.New("the table is already in use")
	}
	t.epoch = time.Now().Add(-hello.Now - max(0, time.Since(hello.Wall)))
	var names parcel
	for first := true; ; first = false {
		var p parcel
		if err := receive(&p); err != nil {
			return err
		}
		if first {
			names = p
		}
		if err := t.restore(&p, &names); err != nil {
			return err
		}
		if p.Last {
			_ = conn.SetReadDeadline(time.Time{})
			return nil
		}
	}
}

// restore applies a parcel. It keeps every trace, even past the capacity.
func (t *Table) restore(p, names *parcel) error {
	for _, a := range p.Accounts {
		t.accounts[a.Key] = &a.Counts
	}
	for _, saved := range p.Traces {
		if int(saved.Counter) >= len(names.Counters) || int(saved.Owner) >= len(names.Owners) || int(saved.User) >= len(names.Users) {
			return errors.New("a trace has an unknown counter or function")
		}
		s := t.traces.insert(saved.ID, names.Counters[saved.Counter], names.Owners[saved.Owner])
		if s == 0 {
			return errors.New("out of memory")
		}
		e := t.traces.entries.at(s)
		e.lifetime, e.expires, e.local = saved.Lifetime, saved.Expires, saved.Local
		t.traces.setUser(e, names.Users[saved.User])
		t.traces.enqueue(s)
	}
	for _, r := range p.Journal {
		at, ok := location{}, false
		for !ok {
			at, ok = t.tryLocate(&r.Charge, r.At)
		}
		t.decide(&r.Charge, &r.Shared, at, r.At)
	}
	return nil
}
