//go:build soak

package soak

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

const (
	// hang is how long no call may take. TCP's waits double, so one that spans an
	// outage can take twice as long as that.
	hang = 30 * time.Second
	// pace leaves CPU for the agent.
	pace = 10 * time.Millisecond
)

// traffic is clients that check every answer, whatever happens to the agent.
type traffic struct {
	t       *testing.T
	ctx     context.Context
	stop    context.CancelFunc
	clients sync.WaitGroup

	// outages is odd while the agent may be down, and grows as each begins and ends.
	outages   atomic.Int64
	exact     atomic.Int64    // traces whose count was checked
	exchanges []*atomic.Int64 // of each direct connection
}

func newTraffic(t *testing.T) *traffic {
	tr := &traffic{t: t}
	tr.ctx, tr.stop = context.WithCancel(t.Context())
	t.Cleanup(tr.end)
	return tr
}

func (tr *traffic) end() {
	tr.stop()
	tr.clients.Wait()
}

// repeat runs step until the traffic ends or step fails.
func (tr *traffic) repeat(name string, step func() error) {
	tr.clients.Go(func() {
		for ; tr.ctx.Err() == nil; time.Sleep(pace) {
			if err := step(); err != nil {
				tr.t.Errorf("%s, at %s: %v", name, time.Now().Format(time.TimeOnly), err)
				return
			}
		}
	})
}

// keep repeats an exchange on one direct connection, which must never break.
func (tr *traffic) keep(name string, conn net.Conn, exchange func() error) {
	count := new(atomic.Int64)
	tr.exchanges = append(tr.exchanges, count)
	tr.repeat(name, func() error {
		defer count.Add(1)
		return errors.Join(conn.SetDeadline(time.Now().Add(hang)), exchange())
	})
}

// awaitProgress waits until each direct connection has made a whole exchange.
func (tr *traffic) awaitProgress() {
	tr.t.Helper()
	for _, count := range tr.exchanges {
		goal := count.Load() + 2
		rig.Eventually(tr.t, "a direct connection goes on", func() bool { return count.Load() >= goal || tr.t.Failed() })
	}
}

func noise(seed byte) *rand.ChaCha8 { return rand.NewChaCha8([32]byte{seed}) }

// serveEcho answers a request with its body, and /endless with noise.
func serveEcho(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/endless" {
		_, _ = io.Copy(w, noise(0))
		return
	}
	body, _ := io.ReadAll(r.Body)
	_, _ = w.Write(body)
}

// post sends bodies of many sizes, in both framings, and expects each back.
func (tr *traffic) post(conn net.Conn, random *rand.Rand) {
	in, source := bufio.NewReader(conn), noise(1)
	tr.keep("keep-alive requests", conn, func() error {
		body := make([]byte, 1+random.IntN(1<<random.IntN(18)))
		_, _ = source.Read(body)
		request := "POST / HTTP/1.1\r\nHost: api\r\ntraceparent: " + rig.NewTrace().Parent() + "\r\n"
		if random.IntN(2) == 0 {
			request += fmt.Sprintf("Content-Length: %d\r\n\r\n%s", len(body), body)
		} else {
			request += fmt.Sprintf("Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n", len(body), body)
		}
		if _, err := io.WriteString(conn, request); err != nil {
			return err
		}
		response, err := http.ReadResponse(in, nil)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		return expect(response.Body, body)
	})
}

// download reads one response that never ends.
func (tr *traffic) download(session *rig.Session) {
	body, source, want := session.Begin("/endless", rig.NewTrace()).Body, noise(0), make([]byte, 8<<10)
	tr.keep("a download", session, func() error {
		_, _ = source.Read(want)
		return expect(body, want)
	})
}

// chat sends what is not HTTP to a server that returns it.
func (tr *traffic) chat(conn net.Conn) {
	source, message := noise(2), make([]byte, 500)
	tr.keep("a raw stream", conn, func() error {
		_, _ = source.Read(message[1:])
		if _, err := conn.Write(message); err != nil {
			return err
		}
		return expect(conn, message)
	})
}

func expect(r io.Reader, want []byte) error {
	got := make([]byte, len(want))
	if _, err := io.ReadFull(r, got); err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return fmt.Errorf("%d bytes came changed", len(want))
	}
	return nil
}

// spend takes one trace after another past its budget, with a connection for each call.
func (tr *traffic) spend(f *rig.Function, url string) {
	tr.repeat("new connections to "+url, func() error {
		return tr.spendTrace(1, func(trace rig.Trace) (rig.Reply, error) { return f.TryGet(url, trace) })
	})
}

// hammer takes each trace far past its budget on one connection, so that the gate answers.
func (tr *traffic) hammer(f *rig.Function, url string) {
	client := f.Client()
	tr.repeat("rows of refusals from "+url, func() error {
		defer client.CloseIdleConnections()
		return tr.spendTrace(10, func(trace rig.Trace) (rig.Reply, error) {
			time.Sleep(pace)
			return rig.Fetch(client, url, trace)
		})
	})
}

// spendTrace makes so many more calls than a new trace's budget. Unless the agent was down
// meanwhile, exactly those must be refused.
func (tr *traffic) spendTrace(excess int, get func(rig.Trace) (rig.Reply, error)) error {
	before, trace := tr.outages.Load(), rig.NewTrace()
	for call := range budget + excess {
		began := time.Now()
		reply, err := get(trace)
		// An agent may die after the store has charged a call, and before it has sent that on.
		// The next agent then charges the call again.
		outages := int((tr.outages.Load()+1)/2 - before/2)
		up, over := outages == 0, call+outages >= budget
		switch {
		case time.Since(began) > hang:
			return fmt.Errorf("call %d took %v: %w", call+1, time.Since(began), err)
		case !up && over && (errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.ECONNABORTED)): // it was being refused
		case err != nil:
			return fmt.Errorf("call %d: %w", call+1, err)
		case !up && (reply.Status == http.StatusOK || reply.Status == http.StatusTooManyRequests && over):
		case over != (reply.Status == http.StatusTooManyRequests) || !over && reply.Status != http.StatusOK:
			return fmt.Errorf("call %d of a budget of %d got %d %s", call+1, budget, reply.Status, reply.Body)
		case call == budget:
			tr.exact.Add(1)
		}
	}
	return nil
}
