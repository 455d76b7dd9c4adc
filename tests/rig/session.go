package rig

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// Session is one HTTP/1.1 connection. Unlike a client's, it is never replaced
// behind the test's back.
type Session struct {
	*net.TCPConn
	t      testing.TB
	reader *bufio.Reader
}

// Open connects as the function, and sends nothing yet.
func (f *Function) Open(address string, options ...DialOption) *Session {
	f.t.Helper()
	conn := f.Dial(address, options...)
	return &Session{conn, f.t, bufio.NewReader(conn)}
}

// Begin sends a GET request, and returns once the head of the response is in.
func (s *Session) Begin(path string, trace Trace) *http.Response {
	s.t.Helper()
	return s.finish("GET "+path+" HTTP/1.1\r\n", trace)
}

// finish sends the rest of a request's head, and reads that of the response.
func (s *Session) finish(head string, trace Trace) *http.Response {
	s.t.Helper()
	head += fmt.Sprintf("Host: %s\r\n", s.RemoteAddr())
	if trace != Untraced {
		head += "traceparent: " + trace.Parent() + "\r\n"
	}
	_, err := io.WriteString(s, head+"\r\n")
	Check(s.t, err)
	response, err := http.ReadResponse(s.reader, nil)
	Check(s.t, err)
	return response
}

// Get sends a GET request, and reads the whole response.
func (s *Session) Get(path string, trace Trace) Reply {
	s.t.Helper()
	return s.read(s.Begin(path, trace))
}

func (s *Session) read(response *http.Response) Reply {
	s.t.Helper()
	body, err := io.ReadAll(response.Body)
	Check(s.t, err)
	return Reply{response.StatusCode, response.Header, string(body)}
}

// Relay makes the proxy stand in the connection, and returns the session. It spends a new
// trace. The gate may answer that refusal itself, so a second one follows whose head comes
// in two parts: only a takeover acknowledges the first.
func (s *Session) Relay() *Session {
	s.t.Helper()
	const mostRequests = 100
	trace := NewTrace()
	for sent := 1; s.Get("/", trace).Status != http.StatusTooManyRequests; sent++ {
		if sent == mostRequests {
			s.t.Fatalf("none of %d requests of one trace was refused", mostRequests)
		}
	}
	_, err := io.WriteString(s, "GET / HTTP/1.1\r\n")
	Check(s.t, err)
	Await(s.t, "unacknowledged bytes", func() int { return Unacknowledged(s.t, s) }, 0)
	Equal(s.t, "status", s.read(s.finish("", trace)).Status, http.StatusTooManyRequests)
	return s
}

// Unacknowledged returns how many of the bytes written to a socket its peer has yet to acknowledge.
func Unacknowledged(t testing.TB, conn syscall.Conn) (bytes int) {
	t.Helper()
	raw, err := conn.SyscallConn()
	Check(t, err)
	Check(t, raw.Control(func(fd uintptr) { bytes, err = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) }))
	Check(t, err)
	return bytes
}

// AwaitEnd waits for the peer to end the connection, and returns how it did:
// io.EOF or a reset.
func (s *Session) AwaitEnd() error {
	s.t.Helper()
	_, err := s.reader.ReadByte()
	if err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		s.t.Fatalf("the connection did not end: read gave %v", err)
	}
	return err
}

// Refusal is the body of the guard's 429.
type Refusal struct {
	Title, Name, Detail, Budget, Function, TraceID string
	Status, Limit, RetryAfterMs                    int
}

// Refused returns the refusal that reply must be.
func Refused(t testing.TB, reply Reply) Refusal {
	t.Helper()
	if reply.Status != http.StatusTooManyRequests {
		t.Fatalf("got %d %q, want a refusal", reply.Status, reply.Body)
	}
	var refusal Refusal
	Check(t, json.Unmarshal([]byte(reply.Body), &refusal))
	return refusal
}
