package stream

import (
	"crypto/tls"
	"errors"
	"io"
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

func TestOneReadReturnsAllTheRecordsThatHaveArrived(t *testing.T) {
	client, _ := connect(t)
	upstream, far := connect(t)
	var pair Pair
	pair.Init(client, upstream, unlimited{})
	defer pair.Close(false)
	pair.SetDeadline(time.Now().Add(time.Minute))

	issuer, wire := pki.New(t), &corked{Conn: far}
	server := tls.Server(wire, &tls.Config{Certificates: []tls.Certificate{issuer.Issue("api.test")}})
	inner := tls.Client(&pair.Upstream, &tls.Config{ServerName: "api.test", RootCAs: issuer.Pool})
	shaken := make(chan error)
	go func() { shaken <- server.Handshake() }()
	must(t, errors.Join(inner.Handshake(), <-shaken))
	leg := pair.Upstream.Over(inner)

	wire.cork = true
	writeRecords := func(texts ...string) {
		for _, text := range texts {
			_, err := io.WriteString(server, text)
			must(t, err)
		}
	}
	wantRead := func(size int, want string, wantErr error) {
		t.Helper()
		buf := make([]byte, size)
		if n, err := leg.Read(buf); string(buf[:n]) != want || !errors.Is(err, wantErr) {
			t.Fatalf("read %q and %v, want %q and %v", buf[:n], err, want, wantErr)
		}
	}

	t.Log("a record that has come in part is not waited for")
	writeRecords("one ", "two ", "three ")
	wire.sendAllBut(t, 1)
	wantRead(100, "one two ", nil)

	t.Log("what does not fit is left for the next read")
	writeRecords("four ", "five ")
	must(t, server.CloseWrite())
	wire.sendAllBut(t, 0)
	wantRead(8, "three fo", nil)
	wantRead(100, "ur five ", io.EOF)
	wantRead(100, "", io.EOF)
}
