package http1

import (
	"errors"
	"slices"
	"strings"
	"testing"
)

var chunkedBody = Body{state: chunkStart}

func TestFaultyHeadsAreReadToTheirEnd(t *testing.T) {
	for start, want := range map[string]Body{
		"GET /\rX HTTP/1.1\r\n":                                      {},
		post + "no colon\r\nContent-Length: 1\r\n":                   sizedBody(1),
		post + " Content-Length: 1\r\n":                              {},
		post + "Content-Length:\r\n 2\r\n":                           sizedBody(2),
		post + "Content-Length: 3, 3\r\n":                            sizedBody(3),
		post + "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n": chunkedBody,
		post + "Content-Length: x\r\nTransfer-Encoding: chunked\r\n": chunkedBody,
		post + "Transfer-Encoding: chunked, chunked\r\n":             chunkedBody,
		post + "Content-Length : 1\r\n":                              EndlessBody(),
		post + "Content-Length: -1\r\n":                              EndlessBody(),
		post + "Content-Length: 1, 2\r\n":                            EndlessBody(),
		post + "Content-Length: 1\r\nContent-Length: 2\r\n":          EndlessBody(),
		post + "Content-Length: 1\r\nTransfer-Encoding: gzip\r\n":    EndlessBody(),
		"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n":          EndlessBody(),
	} {
		head := []byte(start + "Host: h\r\n\r\n")
		var p RequestParser
		var req Request
		for n := range head {
			if err := p.ParseLenient(head[:n], &req); !errors.Is(err, ErrIncomplete) {
				t.Fatalf("%q: %v", head[:n], err)
			}
		}
		fault := new(RequestParser).Parse(head, new(Request))
		err := p.ParseLenient(head, &req)
		if err != nil || fault == nil || !errors.Is(req.Fault, fault) || req.Len != len(head) || string(req.Host) != "h" || req.Body != want {
			t.Errorf("%q: %v, %+v; want the fault %v and the body %+v", head, err, req, fault, want)
		}
		if p != (RequestParser{}) {
			t.Errorf("%q: the parser is not ready for the next head", head)
		}
	}
}

func TestBothHostsAreReported(t *testing.T) {
	var req Request
	err := new(RequestParser).ParseLenient([]byte(post+"Host: a\r\nHost: b\r\n\r\n"), &req)
	if err != nil || string(req.Host) != "a" || string(req.OtherHost) != "b" {
		t.Errorf("%v, %+v", err, req)
	}
}

func TestLongHeadsHoweverSplit(t *testing.T) {
	long := strings.Repeat("x", MaxHead)
	for name, c := range map[string]struct {
		head string
		want Body
	}{
		"long target":        {"\r\nPOST /" + long + " HTTP/1.1\r\n\r\n", Body{}},
		"length first":       {post + "Content-Length: 5\r\nX: " + long + "\r\n\r\n", sizedBody(5)},
		"coding last":        {post + "X: " + long + "\nTransfer-Encoding: chunked\n\n", chunkedBody},
		"length is in doubt": {post + "X: " + long + "\r\nContent-Length: x\r\n\r\n", EndlessBody()},
	} {
		var req Request
		err := new(RequestParser).ParseLenient([]byte(c.head), &req)
		if err != nil || !req.Long() || string(req.Method) != "POST" || req.Target[0] != '/' {
			t.Errorf("%s: %v, %v, %q", name, err, req.Fault, req.Method)
		}
		for _, size := range []int{1, 1000, 1 << 20} {
			var h LongHead
			var body Body
			length, ended := 0, false
			for piece := range slices.Chunk([]byte(c.head+"more\r\n\r\n"), size) {
				var n int
				n, body, ended = h.Scan(piece)
				if length += n; ended {
					break
				}
			}
			if !ended || length != len(c.head) || body != c.want {
				t.Errorf("%s, in pieces of %d: %d of %d bytes, and the body %+v", name, size, length, len(c.head), body)
			}
		}
	}
}

// checkLenient is a part of FuzzFraming. The two ways to parse a head must agree.
func checkLenient(t *testing.T, stream []byte) {
	t.Helper()
	var strict, lenient Request
	strictErr := new(RequestParser).Parse(stream, &strict)
	if new(RequestParser).ParseLenient(stream, &lenient) != nil {
		if strictErr == nil {
			t.Fatal("only the strict parser found a head")
		}
		return
	}
	if !lenient.Long() && !errors.Is(lenient.Fault, strictErr) || strictErr == nil && (strict.Len != lenient.Len || strict.Body != lenient.Body) {
		t.Fatalf("strict: %+v, %v; lenient: %+v", strict, strictErr, lenient)
	}
}
