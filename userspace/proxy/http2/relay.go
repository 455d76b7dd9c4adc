// Package http2 relays one HTTP/2 connection, and lets a guard refuse its streams.
//
// The relay works on frames, and is no endpoint. Stream ids, flow control,
// priorities, PING and extensions stay between the client and the server, so
// nothing is queued: one goroutine for each direction reads a batch of frames
// and writes it on. A peer that does not read stalls its own connection only.
//
// Until a stream is refused every frame passes unchanged, except that SETTINGS
// are capped to what the relay is willing to buffer. A refused stream never
// reaches the server, and the relay answers it. That has three consequences:
//
//   - The server has missed a header block, so its HPACK table and the client's
//     differ. From then on requests are encoded anew, with no dynamic table.
//     Responses are never decoded, as our answers leave the client's table alone.
//   - The server has missed DATA, which the relay credits back to the client.
//   - The client has got DATA that the server never sent, so the relay keeps as
//     much of the client's next credit for the connection.
package http2

import (
	"errors"
	"io"
	"sync"
	"time"

	"golang.org/x/net/http2"

	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/trace"
)

const (
	// maxFrameSize and maxTableSize are the protocol's defaults, and the most
	// that either peer is told of the other's.
	maxFrameSize = 16 << 10
	maxTableSize = 4 << 10
	// maxHeadSize bounds a request's header block, both on the wire and decoded.
	maxHeadSize = 256 << 10

	// maxBacklog is how many bytes of the relay's own frames a client may leave
	// unread before the relay stops reading from it.
	maxBacklog = 32 << 10

	initialWindow = 1<<16 - 1
	maxStreamID   = 1<<31 - 1

	// linger is how long a client gets to close a connection that the relay ended.
	linger = 5 * time.Second
)

// The limits that are reported to [Guard.CountLimit].
const (
	LimitHeadSize = "head_size"
	LimitResets   = "http2_resets"
)

// A Conn is one leg of the relay.
type Conn interface {
	io.ReadWriter
	CloseWrite() error
	SetReadDeadline(time.Time) error
	SetWriteDeadline(time.Time) error
}

// A Guard stands for the function whose connection is relayed.
type Guard interface {
	// Charge returns no Refusal if the request may be forwarded. Only then may it
	// return a Place.
	Charge(Request, header.Fields) (Place, *Refusal)
	// Reserve and Release account for memory beyond that of an idle connection.
	Reserve(bytes int) bool
	Release(bytes int)
	// AllowReset is asked when the client cancels a stream that the server has
	// not begun to answer. False ends the connection.
	AllowReset() bool
	CountLimit(name string)
}

// A Place is what a request holds until its first HEADERS come back, or never will.
type Place interface{ Return() }

// A Request is what the relay reads of a stream's head.
type Request struct {
	Method, Authority, Path string
	Trace                   trace.ID // from traceparent
}

// A Relay serves one connection.
type Relay struct {
	client, server Conn
	guard          Guard

	// writeMu is the right to write to the client. The response side holds it
	// until the server's first SETTINGS are through, and during a header block,
	// where no frame of ours may come. Take it before mu.
	writeMu sync.Mutex

	mu      sync.Mutex
	streams streamTable
	refused refusals
	own     ownFrames
	// window is the client's receive window for the connection. The server's
	// view of it is too large by debt.
	window, debt int64
	changed      sync.Cond // signals a change of window, own, ending or clientGone
	clientGone   bool      // no more credit will come
	drain        drainState
	sending      bool // a goroutine is on its way with own
	ending       bool // the relay itself is ending the connection
	finished     bool // nothing more can be sent to the client
}

// New returns a relay for a connection on which the client's preface is the
// next thing to read. If upgraded, an HTTP/1.1 request that has already been
// charged became stream 1.
func New(client, server Conn, guard Guard, upgraded bool) *Relay {
	r := &Relay{client: client, server: server, guard: guard, window: initialWindow}
	r.changed.L = &r.mu
	r.streams = streamTable{open: make(map[uint32]streamState), limit: maxStreamID}
	r.refused.streamWindow = initialWindow
	r.own.tableSize = maxTableSize
	if upgraded {
		r.streams.last = 1
		r.streams.open[1] = requestEnded
	}
	r.writeMu.Lock() // handed to the response side
	return r
}

// Run relays until both directions have ended. The caller then closes both
// legs: in good order if Run returns nil, and else with a reset.
func (r *Relay) Run() error {
	responses := make(chan error, 1)
	go func() { responses <- r.relayResponses() }()
	err := r.relayRequests()

	r.mu.Lock()
	r.clientGone = true
	r.streams.abandon()
	r.changed.Broadcast()
	r.mu.Unlock()
	err = errors.Join(err, <-responses)

	r.mu.Lock()
	defer r.mu.Unlock()
	r.refused.stopTimer()
	r.drain.stopTimer()
	r.guard.Release(r.streams.reserved + r.refused.reserved)
	r.streams.reserved, r.refused = 0, refusals{}
	return err
}

// abort wakes both directions from whatever they wait for.
func (r *Relay) abort() {
	past := time.Unix(1, 0)
	for _, conn := range []Conn{r.client, r.server} {
		// An error means that the leg is closed, which wakes its users too.
		_ = conn.SetReadDeadline(past)
		_ = conn.SetWriteDeadline(past)
	}
}

// endLocked has the response side send what is left, and close its direction.
func (r *Relay) endLocked() {
	r.ending = true
	r.changed.Broadcast()
	_ = r.server.SetReadDeadline(time.Unix(1, 0))
}

// A violation is a fault of the client's that ends the connection. The reason
// goes to it in GOAWAY.
type violation struct {
	code   http2.ErrCode
	reason string
}

func (v violation) Error() string { return "egress-guard: " + v.reason }

var errNoMemory = violation{http2.ErrCodeEnhanceYourCalm, "the function's allowance of buffers is used up"}

// fail ends the connection with GOAWAY, within a bounded time.
func (r *Relay) fail(v violation) {
	deadline := time.Now().Add(linger)
	_ = r.client.SetReadDeadline(deadline)
	_ = r.client.SetWriteDeadline(deadline)

	r.mu.Lock()
	defer r.mu.Unlock()
	r.streams.limit = min(r.streams.limit, r.streams.last)
	r.own.goAway(r.streams.limit, v.code, v.Error())
	r.endLocked()
}

// kickLocked has the relay's own frames sent, and ends a drain that is complete.
//
// A goroutine sends them, because the request side must go on reading: a client
// may well finish its write before it reads again.
func (r *Relay) kickLocked() {
	if r.own.pending() > 0 && !r.sending {
		r.sending = true
		go r.sendOwn()
	}
	r.endIfDrainedLocked()
}

func (r *Relay) sendOwn() {
	r.writeMu.Lock()
	defer r.writeMu.Unlock()
	if r.writeOwn() != nil {
		r.abort()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sending = false
	r.kickLocked()
}

// writeOwn writes the relay's own frames. The caller holds writeMu.
func (r *Relay) writeOwn() error {
	r.mu.Lock()
	frames, finished := r.own.take(), r.finished
	r.changed.Broadcast()
	r.mu.Unlock()
	if len(frames) == 0 || finished {
		return nil
	}
	if len(frames) > idleBufferSize {
		if !r.guard.Reserve(2 * maxBacklog) { // these, and those that gather meanwhile
			return errNoMemory
		}
		defer r.guard.Release(2 * maxBacklog)
	}
	_, err := r.client.Write(frames)
	return err
}

// update runs change under the lock, and sends the frames that it made.
func (r *Relay) update(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.finished {
		change()
		r.kickLocked()
	}
}
