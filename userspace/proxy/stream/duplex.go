package stream

import (
	"errors"
	"io"
	"math"
	"sync"
	"sync/atomic"
)

// A Duplex runs the two directions of a connection, and passes the end of either
// on: a half-close as a half-close, and a failure as a reset.
type Duplex struct {
	Client, Upstream *Leg

	ended   atomic.Int32 // directions that will carry no more
	stopped atomic.Bool  // the legs are to be handed on
	failed  atomic.Bool  // the connection has been reset
	second  sync.WaitGroup
}

// Run pumps the client with up and the upstream with down, until both have
// ended or returned ErrStop.
func (d *Duplex) Run(up, down func() error) {
	d.second.Add(1)
	go func() {
		defer d.second.Done()
		d.finish(d.Upstream, d.Client, down())
	}()
	d.finish(d.Client, d.Upstream, up())
	d.second.Wait()
}

// Ended reports whether either direction will carry no more.
func (d *Duplex) Ended() bool { return d.ended.Load() > 0 }

// Stopped reports whether a consumer has returned [ErrStop]. The other is then
// woken, and should return it too.
func (d *Duplex) Stopped() bool { return d.stopped.Load() }

// Failed reports whether the connection has been reset.
func (d *Duplex) Failed() bool { return d.failed.Load() }

func (d *Duplex) finish(src, dst *Leg, err error) {
	switch {
	case errors.Is(err, ErrStop):
		d.stopped.Store(true)
		dst.sock.wake()
	case errors.Is(err, io.EOF):
		_ = dst.CloseWrite() // if dst has failed, its own pump will see it
		last := d.ended.Add(1) == 2
		dst.sock.wake()
		// The end that is done sending can still reset, vanish, or be closed here.
		if !last && !errors.Is(src.Pump(d.awaitOther, nil, nil), ErrStop) {
			d.fail()
		}
	case dst.sock.broken.Load():
		// A server that refuses an upload answers and then resets. The other
		// direction has yet to carry that answer, and then meets the failure itself.
		d.ended.Add(1)
		dst.sock.wake()
	default:
		d.fail()
	}
}

func (d *Duplex) awaitOther([]byte) (int, error) {
	if d.ended.Load() == 2 || d.stopped.Load() {
		return 0, ErrStop
	}
	return 0, ErrPause
}

func (d *Duplex) fail() {
	d.failed.Store(true)
	d.Client.sock.pair.PassReset()
}

// Relay carries bytes both ways, unread, until the connection ends.
func Relay(client, upstream *Leg) {
	d := Duplex{Client: client, Upstream: upstream}
	d.Run(
		func() error { return client.Pump(copier{upstream}.consume, upstream, copier{}) },
		func() error { return upstream.Pump(copier{client}.consume, client, copier{}) },
	)
}

// copier is the consumer and the payload of a stream that is all payload.
type copier struct{ dst *Leg }

func (c copier) consume(data []byte) (int, error) {
	if len(data) == 0 {
		return 0, nil
	}
	return c.dst.Write(data)
}

func (copier) Opaque() int64 { return math.MaxInt64 }
func (copier) Skip(int64)    {}
