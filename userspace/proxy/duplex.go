package proxy

import (
	"errors"
	"io"
	"math"
	"sync"
	"sync/atomic"
)

// duplex runs the two directions of a connection, and passes the end of either
// on: a half-close as a half-close, and a failure as a reset.
type duplex struct {
	client, upstream *leg

	ended   atomic.Int32 // directions that will carry no more
	stopped atomic.Bool  // the legs are to be handed on
	failed  atomic.Bool  // the connection has been reset
	second  sync.WaitGroup
}

// both pumps the client with up and the upstream with down, until both have
// ended or returned errStop.
func (d *duplex) both(up, down func() error) {
	d.second.Add(1)
	go func() {
		defer d.second.Done()
		d.finish(d.upstream, d.client, down())
	}()
	d.finish(d.client, d.upstream, up())
	d.second.Wait()
}

func (d *duplex) finish(src, dst *leg, err error) {
	switch {
	case errors.Is(err, errStop):
		d.stopped.Store(true)
		dst.sock.wake()
	case errors.Is(err, io.EOF):
		_ = dst.CloseWrite() // if dst has failed, its own pump will see it
		last := d.ended.Add(1) == 2
		dst.sock.wake()
		// The end that is done sending can still reset, vanish, or be closed here.
		if !last && !errors.Is(src.pump(consumerFunc(d.awaitOther), nil, nil), errStop) {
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

func (d *duplex) awaitOther([]byte) (int, error) {
	if d.ended.Load() == 2 || d.stopped.Load() {
		return 0, errStop
	}
	return 0, errPause
}

func (d *duplex) fail() {
	d.failed.Store(true)
	d.client.sock.conn.passReset()
}

// relay carries bytes both ways, unread, until the connection ends.
func (c *conn) relay(client, upstream *leg) {
	d := duplex{client: client, upstream: upstream}
	d.both(
		func() error { return client.pump(copier{upstream}, upstream, copier{}) },
		func() error { return upstream.pump(copier{client}, client, copier{}) },
	)
}

// copier is the consumer and the payload of a stream that is all payload.
type copier struct{ dst *leg }

func (c copier) consume(data []byte) (int, error) {
	if len(data) == 0 {
		return 0, nil
	}
	return c.dst.Write(data)
}

func (copier) Opaque() int64 { return math.MaxInt64 }
func (copier) Skip(int64)    {}
