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
	"testing"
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
	head := fmt.Sprintf("GET %s HTTP/1.1\r\nHost: %s\r\n", path, s.RemoteAddr())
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
	response := s.Begin(path, trace)
	body, err := io.ReadAll(response.Body)
	Check(s.t, err)
	return Reply{response.StatusCode, response.Header, string(body)}
}

// Relay makes the agent stand in the connection, and returns the session. It
// spends a new trace, since a refusal is a takeover.
func (s *Session) Relay() *Session {
	s.t.Helper()
	const mostRequests = 100
	trace := NewTrace()
	for range mostRequests {
		if s.Get("/", trace).Status == http.StatusTooManyRequests {
			return s
		}
	}
	s.t.Fatalf("none of %d requests of one trace was refused", mostRequests)
	return nil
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
