package stream

import (
	"crypto/tls"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"egress-guard/tests/pki"
)

type unlimited struct{}

func (unlimited) Reserve(int) bool { return true }
func (unlimited) Release(int)      {}
func (unlimited) Occupied(int)     {}

// A corked connection keeps what is written to it while cork is set.
type corked struct {
	net.Conn
	cork bool
	kept []byte
}

func (c *corked) Write(p []byte) (int, error) {
	if !c.cork {
		return c.Conn.Write(p)
	}
	c.kept = append(c.kept, p...)
	return len(p), nil
}

// sendAllBut sends the kept bytes in one segment, except the last n.
func (c *corked) sendAllBut(t *testing.T, n int) {
	t.Helper()
	must(t, c.SetWriteDeadline(time.Time{})) // close_notify leaves one that has passed
	sent, err := c.Conn.Write(c.kept[:len(c.kept)-n])
	must(t, err)
	c.kept = c.kept[sent:]
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func connect(t *testing.T) (near, far *net.TCPConn) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer listener.Close()
	near, err = net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	must(t, err)
	far, err = listener.AcceptTCP()
	must(t, err)
	t.Cleanup(func() { far.Close() })
	return near, far
}

// overTLS returns a leg, the corked wire from its server, and the server's end.
func overTLS(t *testing.T) (*Leg, *corked, *tls.Conn) {
	client, _ := connect(t)
	upstream, far := connect(t)
	pair := new(Pair)
	pair.Init(client, upstream, unlimited{})
	t.Cleanup(func() { pair.Close(false) })
	pair.SetDeadline(time.Now().Add(time.Minute))

	issuer, wire := pki.New(t), &corked{Conn: far}
	server := tls.Server(wire, &tls.Config{Certificates: []tls.Certificate{issuer.Issue("api.test")}})
	inner := tls.Client(&pair.Upstream, &tls.Config{ServerName: "api.test", RootCAs: issuer.Pool})
	shaken := make(chan error)
	go func() { shaken <- server.Handshake() }()
	must(t, errors.Join(inner.Handshake(), <-shaken))
	wire.cork = true
	return pair.Upstream.Over(inner), wire, server
}

func writeRecords(t *testing.T, to *tls.Conn, texts ...string) {
	t.Helper()
	for _, text := range texts {
		_, err := io.WriteString(to, text)
		must(t, err)
	}
}

func TestAPumpLeavesNoWholeRecordUnread(t *testing.T) {
	leg, wire, server := overTLS(t)
	leg.sock.lent = true // so that a short read is the last
	consumed := make(chan byte, 100)
	go func() {
		defer close(consumed)
		_ = leg.Pump(func(data []byte) (int, error) {
			for _, b := range data {
				consumed <- b
			}
			return len(data), nil
		}, nil, nil)
	}()
	// Each round sends records of one byte in a segment, which may end inside the last.
	r := rand.New(rand.NewPCG(1, 0))
	var sent, got byte
	for round := range 500 {
		for range 1 + r.IntN(3) {
			writeRecords(t, server, string([]byte{sent}))
			sent++
		}
		withheld := r.IntN(2) * r.IntN(20)
		wire.sendAllBut(t, withheld)
		for ; got != sent-byte(min(withheld, 1)); got++ {
			select {
			case b, open := <-consumed:
				if b != got || !open {
					t.Fatalf("round %d: got byte %d, want %d", round, b, got)
				}
			case <-time.After(time.Minute):
				t.Fatalf("round %d: a record is left unread", round)
			}
		}
	}
}

func TestOneReadReturnsAllTheRecordsThatHaveArrived(t *testing.T) {
	leg, wire, server := overTLS(t)
	wantRead := func(size int, want string, wantErr error) {
		t.Helper()
		buf := make([]byte, size)
		if n, err := leg.Read(buf); string(buf[:n]) != want || !errors.Is(err, wantErr) {
			t.Fatalf("read %q and %v, want %q and %v", buf[:n], err, want, wantErr)
		}
	}

	t.Log("a record that has come in part is not waited for")
	writeRecords(t, server, "one ", "two ", "three ")
	wire.sendAllBut(t, 1)
	wantRead(100, "one two ", nil)

	t.Log("what does not fit is left for the next read")
	writeRecords(t, server, "four ", "five ")
	must(t, server.CloseWrite())
	wire.sendAllBut(t, 0)
	wantRead(8, "three fo", nil)
	wantRead(100, "ur five ", io.EOF)
	wantRead(100, "", io.EOF)
}
