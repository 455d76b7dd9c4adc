package http1

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
)

// seen is a request, and where in the stream it ends: 0 if it does not.
type seen struct {
	method, target string
	end            int
}

// frame follows a stream that arrives in pieces of the given size.
func frame(stream string, size int) (requests []seen, _ error) {
	var (
		p        RequestParser
		req      Request
		data     = []byte(stream)
		from, to int
	)
	for to < len(data) {
		to = min(to+size, len(data))
		for from < to {
			if req.Body.Done() {
				err := p.Parse(data[from:to], &req)
				if errors.Is(err, ErrIncomplete) {
					break
				} else if err != nil {
					return requests, err
				}
				from += req.Len
				requests = append(requests, seen{method: string(req.Method), target: string(req.Target)})
			}
			n, err := req.Body.Scan(data[from:to])
			if err != nil {
				return requests, err
			}
			if from += n; req.Body.Done() {
				requests[len(requests)-1].end = from
			}
		}
	}
	return requests, nil
}

const (
	post    = "POST / HTTP/1.1\r\n"
	chunked = post + "Transfer-Encoding: chunked\r\n\r\n"
)

// wholeRequests each hold exactly one request.
var wholeRequests = []string{
	"GET / HTTP/1.1\r\nHost: h\r\n\r\n",
	"\r\n\r\n\nGET / HTTP/1.1\r\n\r\n",
	" GET\t/  HTTP/1.1 \r\n\r\n",
	"GET / HTTP/1.0\nHost: h\n\n",
	"get /a b http/1.1\r\n\r\n",
	"M-SEARCH * HTTP/1.1\r\n\r\n",
	"GET /\x01\xff HTTP/7.3\r\n\r\n",
	"GET /simple\r\n",
	"CONNECT h:443 HTTP/1.1\r\n\r\n",
	"CONNECT  HTTP/0.0\n\n",
	"GET HTTP/1.1\r\n\r\n",
	"GET http://h/ HTTP/1.1\r\nX: a\r\n\tContent-Length: 5\r\n \r\n\r\n",
	post + "Host: h\r\nHost: h\r\ncontent-LENGTH:03 \r\nContent-Length: 3\r\n\r\nabc",
	chunked + "A \t;x=\"y\"\r\n0123456789\r\n000\r\nSum: 1\r\n\r\n",
	post + "Transfer-Encoding: gzip\r\nTransfer-Encoding: Chunked\r\n\r\n0\r\n\r\n",
}

var faultyRequests = map[string]error{
	"\x16\x03\x01":                     ErrNotHTTP,
	"{\"a\":1}":                        ErrNotHTTP,
	"PING\r\n":                         ErrNotHTTP,
	"GET key\r\n":                      ErrNotHTTP,
	"SSH-2.0-OpenSSH_9.2 Debian\r\n":   ErrNotHTTP,
	"OPTIONS * RTSP/1.0\r\n":           ErrNotHTTP,
	"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n": ErrHTTP2,

	"GET /\rX HTTP/1.1\r\n\r\n":                                      errBareCR,
	post + "X: 1\rContent-Length: 1\r\n\r\n":                         errBareCR,
	post + "Content-Length : 1\r\n\r\n":                              errFieldName,
	post + "no colon\r\n\r\n":                                        errFieldName,
	post + ": 1\r\n\r\n":                                             errFieldName,
	post + " Content-Length: 1\r\n\r\n":                              errFold,
	post + "Transfer-Encoding:\r\n chunked\r\n\r\n":                  errFold,
	post + "Content-Length: +1\r\n\r\n":                              errLength,
	post + "Content-Length: 1, 1\r\n\r\n":                            errLength,
	post + "Content-Length:\r\n\r\n":                                 errLength,
	post + "Content-Length: 18446744073709551617\r\n\r\n":            errLength,
	post + "Content-Length: 1\r\nContent-Length: 2\r\n\r\n":          errTwoLengths,
	post + "Host: a\r\nHost: b\r\n\r\n":                              errTwoHosts,
	post + "Content-Length: 0\r\nTransfer-Encoding: chunked\r\n\r\n": errTwoFramings,
	post + "Transfer-Encoding: identity\r\n\r\n":                     errCoding,
	post + "Transfer-Encoding: chunked, chunked\r\n\r\n":             errCoding,
	"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n":          errCoding,

	chunked + "\r\n":                  errChunkSize,
	chunked + "0x1\r\n":               errChunkSize,
	chunked + "1 1\r\n":               errChunkSize,
	chunked + "1\nx":                  errChunkSize,
	chunked + "10000000000000001\r\n": errChunkSize,
	chunked + "1;x\ny":                errChunkLineEnd,
	chunked + "1\r\nxx":               errChunkLineEnd,
	chunked + "0\r\n\n":               errTrailer,
	chunked + "0\r\nX: 1\n\r\n":       errTrailer,
}

func TestWholeRequestsHoweverSplit(t *testing.T) {
	for _, request := range wholeRequests {
		for size := 1; size <= 2*len(request); size++ {
			got, err := frame(request+request, size)
			if err != nil || len(got) != 2 || got[0].end != len(request) || got[1].end != 2*len(request) {
				t.Fatalf("%q twice, in pieces of %d: %v, %v", request, size, got, err)
			}
		}
	}
}

func TestFaultsHoweverSplit(t *testing.T) {
	for request, want := range faultyRequests {
		for size := 1; size <= len(request); size++ {
			if _, err := frame(request, size); !errors.Is(err, want) {
				t.Fatalf("%q in pieces of %d: %v, want %v", request, size, err, want)
			}
		}
	}
}

func TestHeadLimit(t *testing.T) {
	head := func(size int) string { return post + "X: " + strings.Repeat("x", size-len(post)-7) + "\r\n\r\n" }
	long := strings.Repeat("x", MaxHead)
	for name, c := range map[string]struct {
		stream string
		want   error
	}{
		"at the limit": {head(MaxHead), nil},
		"one past it":  {head(MaxHead + 1), ErrHeadTooLarge},
		"long target":  {"frob /" + long, ErrHeadTooLarge},
		"empty lines":  {strings.Repeat("\n", MaxHead-2) + post, ErrHeadTooLarge},
		"long word":    {long, ErrNotHTTP},
		"long text":    {"say " + long, ErrNotHTTP},
	} {
		for _, size := range []int{1, 1000, 1 << 20} {
			if _, err := frame(c.stream, size); !errors.Is(err, c.want) {
				t.Errorf("%s, in pieces of %d: %v, want %v", name, size, err, c.want)
			}
		}
	}
}

// If Parse looked again at the lines it had passed, it would find them spoiled.
func TestParseDoesNotGoBack(t *testing.T) {
	var p RequestParser
	buf := []byte(post)
	for range 100 {
		buf = append(buf, "X: yyy\r\n"...)
		if err := p.Parse(buf, new(Request)); !errors.Is(err, ErrIncomplete) {
			t.Fatal(err)
		}
		clear(buf)
	}
	if err := p.Parse(append(buf, "\r\n"...), new(Request)); err != nil {
		t.Fatal(err)
	}
}

func TestCertain(t *testing.T) {
	for start, want := range map[string]bool{
		"": false, "GE": false, "GET ": false, "GET k": false, "LIST /": false,
		"GET /": true, "PUT http://": true, "frob x HTTP/1.1\n": true,
	} {
		var p RequestParser
		if err := p.Parse([]byte(start), new(Request)); !errors.Is(err, ErrIncomplete) || p.Certain([]byte(start)) != want {
			t.Errorf("%q: %v, want certain=%v", start, err, want)
		}
	}
}

func parse(t *testing.T, head string) (req Request) {
	t.Helper()
	if err := new(RequestParser).Parse([]byte(head), &req); err != nil {
		t.Fatalf("%q: %v", head, err)
	}
	return req
}

func TestFields(t *testing.T) {
	r := parse(t, "PUT /p?q HTTP/1.1\r\nHOST:  h:1 \r\nConnection: Upgrade, Close\r\nUpgrade: x, h2c\r\nExpect: 100-continue\r\n"+
		"traceparent:\r\n 00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01\r\n\r\n")
	if string(r.Host) != "h:1" || string(r.Target) != "/p?q" || r.Trace.IsZero() ||
		!r.Close || !r.Expect || !r.H2C || r.HTTP10 || r.Asked() != AskedUpgrade {
		t.Errorf("%+v", r)
	}
	if !parse(t, "GET / HTTP/1.0\r\n\r\n").Close || parse(t, "GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n").Close {
		t.Error("HTTP/1.0 closes unless it asks for keep-alive")
	}
}

func TestTraceparentRows(t *testing.T) {
	rows, err := os.ReadFile("../trace/testdata/traceparent.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(rows)) {
		var row struct {
			Headers      []string
			TraceID, Why string
		}
		if err := json.Unmarshal([]byte(line), &row); err != nil {
			t.Fatal(err)
		}
		id := parse(t, post+strings.Join(row.Headers, "\r\n")+"\r\n\r\n").Trace
		if id.IsZero() != (row.TraceID == "") || !id.IsZero() && id.String() != row.TraceID {
			t.Errorf("%s: got %v, want %q", row.Why, id, row.TraceID)
		}
	}
}

// serve reads a stream as net/http's server does.
func serve(stream string) (requests []seen) {
	source := strings.NewReader(stream)
	in := bufio.NewReader(source)
	for {
		for b, _ := in.Peek(1); len(b) == 1 && (b[0] == '\r' || b[0] == '\n'); b, _ = in.Peek(1) {
			_, _ = in.Discard(1)
		}
		req, err := http.ReadRequest(in)
		if err != nil {
			return requests
		}
		requests = append(requests, seen{method: req.Method, target: req.RequestURI})
		if _, err := io.Copy(io.Discard, req.Body); err != nil {
			return requests
		}
		requests[len(requests)-1].end = len(stream) - source.Len() - in.Buffered()
	}
}

// FuzzFraming checks that net/http finds no request that we miss, and that
// splitting the bytes changes nothing, for requests and for responses.
func FuzzFraming(f *testing.F) {
	for _, s := range slices.Concat(wholeRequests, wholeResponses) {
		f.Add(s+s, uint8(0))
	}
	for s := range faultyRequests {
		f.Add(s+wholeRequests[0], uint8(3))
	}
	f.Fuzz(func(t *testing.T, stream string, split uint8) {
		checkResponses(t, stream, int(split)+1)
		checkLenient(t, []byte(stream))

		ours, err := frame(stream, len(stream))
		if again, errAgain := frame(stream, int(split)+1); !slices.Equal(ours, again) || !errors.Is(err, errAgain) {
			t.Fatalf("whole: %v, %v; split: %v, %v", ours, err, again, errAgain)
		}
		for i, theirs := range serve(stream) {
			switch {
			case i == len(ours) && err == nil, len(ours) == 0 && errors.Is(err, ErrNotHTTP) && len(stream) < MaxHead:
				t.Fatalf("missed request %d, %v: %v", i, theirs, err)
			case i == len(ours):
				return // the proxy stops here, so the server never gets it
			case ours[i].method != theirs.method:
				t.Fatalf("request %d is %v, not %v", i, theirs, ours[i])
			case ours[i].end != 0 && theirs.end != 0 && ours[i].end != theirs.end:
				t.Fatalf("request %d ends at %d, not %d", i, theirs.end, ours[i].end)
			}
		}
	})
}

func BenchmarkParse(b *testing.B) {
	head := []byte("GET /functions/v1/checkout?item=42 HTTP/1.1\r\nHost: example.test\r\nUser-Agent: bench\r\n" +
		"Accept: */*\r\ntraceparent: 00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01\r\n\r\n")
	var p RequestParser
	var req Request
	b.ReportAllocs()
	for b.Loop() {
		if err := p.Parse(head, &req); err != nil {
			b.Fatal(err)
		}
	}
}
