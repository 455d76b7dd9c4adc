package http1

import (
	"errors"
	"slices"
	"strings"
	"testing"
)

// responseEnds follows a stream that arrives in pieces of the given size.
func responseEnds(stream string, size int, asked Asked) (ends []int, last Progress, err error) {
	var r Response
	at := 0
	for piece := range slices.Chunk([]byte(stream), size) {
		for len(piece) > 0 {
			var n int
			if n, last, err = r.Scan(piece, asked); err != nil {
				return ends, last, err
			}
			if at, piece = at+n, piece[n:]; last != More {
				ends = append(ends, at)
			}
		}
	}
	return ends, last, nil
}

const ok = "HTTP/1.1 200 OK\r\n"

var wholeResponses = []string{
	ok + "Content-Length: 3\r\n\r\nabc",
	"\r\nHTTP/1.0 200\ncontent-length:0\n\n",
	ok + "odd line\r\nX: " + strings.Repeat("x", 200) + "\r\nContent-Length: 0\r\n\r\n",
	ok + "Content-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nSum: 1\r\n\r\n",
	"HTTP/1.1 100 Continue\r\nContent-Length: 7\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n",
	"HTTP/1.1 304 Not Modified\r\nTransfer-Encoding: chunked\r\n\r\n",
}

func TestResponsesHoweverSplit(t *testing.T) {
	for _, response := range wholeResponses {
		for size := 1; size <= 2*len(response); size++ {
			ends, _, err := responseEnds(response+response, size, AskedPlain)
			if err != nil || !slices.Equal(ends, []int{len(response), 2 * len(response)}) {
				t.Fatalf("%q twice, in pieces of %d: %v, %v", response, size, ends, err)
			}
		}
	}
}

func TestWhatAResponseHeadMeans(t *testing.T) {
	for _, c := range []struct {
		head  string
		asked Asked
		want  Progress
		err   error
	}{
		{ok + "Content-Length: 3\r\n\r\n", AskedHead, Ended, nil},
		{ok + "Content-Length: 3\r\n\r\n", AskedConnect, Switched, nil},
		{"HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n", AskedConnect, Ended, nil},
		{"HTTP/1.1 101 Yes\r\n\r\n", AskedUpgrade, Switched, nil},
		{ok + "\r\n" + wholeResponses[0], AskedPlain, More, nil},
		{ok + "Content-Length: 0\r\nTransfer-Encoding: gzip\r\n\r\n", AskedPlain, More, nil},
		{ok + "Content-Length: x\r\n", AskedPlain, More, errLength},
		{"HTTP/1.1 OK\r\n", AskedPlain, More, ErrNotHTTP},
		{"<", AskedPlain, More, ErrNotHTTP},
	} {
		if _, got, err := responseEnds(c.head, 1, c.asked); got != c.want || !errors.Is(err, c.err) {
			t.Errorf("%q: %v, %v; want %v, %v", c.head, got, err, c.want, c.err)
		}
	}
}

// checkResponses is a part of FuzzFraming. A very long line may end the scan
// of a split stream early, but no response may end in another place.
func checkResponses(t *testing.T, stream string, size int) {
	t.Helper()
	whole, _, _ := responseEnds(stream, len(stream)+1, AskedPlain)
	split, _, err := responseEnds(stream, size, AskedPlain)
	if err != nil {
		whole = whole[:min(len(whole), len(split))]
	}
	if !slices.Equal(whole, split) {
		t.Fatalf("responses end at %v, but at %v when split", whole, split)
	}
}

func TestResponseIsResumedAndSkipped(t *testing.T) {
	var r Response
	scan := func(data string, want Progress, inHead bool) {
		t.Helper()
		if n, got, err := r.Scan([]byte(data), AskedPlain); n != len(data) || got != want || err != nil || r.InHead() != inHead {
			t.Fatalf("%q: %d, %v, %v, and InHead is %v", data, n, got, err, r.InHead())
		}
	}
	scan("HT", More, true)
	scan("TP/1.1 200 OK\r\n", More, true)
	if r.Skip(0) != More || !r.InHead() {
		t.Fatal("skipping nothing ended a head")
	}
	scan("Content-Length: 5\r\n\r\na", More, false)
	if r = ResumeResponse(r.Body); !r.Started() || r.InHead() {
		t.Fatal("the scanner is not in the middle of the body")
	}
	if r.Skip(3) != More || r.Skip(1) != Ended || r != (Response{}) {
		t.Fatalf("after the last byte, the scanner is %+v", r)
	}

	scan(ok+"Transfer-Encoding: chunked\r\n\r\n5\r\n", More, false)
	if r = ResumeResponse(r.Body); r.Skip(5) != More {
		t.Fatal("a chunk ended the response")
	}
	scan("\r\n0\r\n\r\n", Ended, false)

	scan(ok+"\r\n", More, false)
	if r.Skip(1<<62) != More || !r.Body.Endless() {
		t.Fatal("a close-delimited body has an end")
	}
	if ResumeResponse(Body{}) != (Response{}) {
		t.Fatal("a body that is done does not give a new scanner")
	}
}
