package proxy

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/net/http2"

	"egress-guard/userspace/wire/http1"
)

var (
	enforcing = fmt.Sprintf(fixturePolicy, "fn")
	observing = enforcing + "mode: observe\n"
)

const unmatching = `{key: fn, cgroup: /fn, rules: [{matches: '^http://guarded\.test/', ttl: 60, budget: {local: 9, global: 9}}]}`

func (f *fixture) wantRequests(want uint64) {
	f.t.Helper()
	if s := f.stats(); s.Allowed+s.Refused+s.WouldRefuse+s.Unmatched != want {
		f.t.Errorf("counted %+v, want %d requests", s, want)
	}
}

func TestBytesThatStopBeingHTTPPass(t *testing.T) {
	const upgrade = "POST /attach HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n"
	exchanges := map[string][2]string{
		"no length":          {post("/attach", 0), "HTTP/1.1 200 OK\r\n\r\n"},
		"length":             {post("/attach", 0), okReply},
		"upgrade, no length": {upgrade, "HTTP/1.1 200 OK\r\n\r\n"},
		"upgrade, length":    {upgrade, okReply},
		"upgrade, long body": {upgrade, "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n"},
	}
	talks := map[string][]string{
		"letters":      {"ls", "ls", " -l", " -l", "\n", "total 0\n"},
		"lines":        {"echo hello\n", "hello\n"},
		"binary":       {"\x01\x00", "\x02\x00"},
		"server first": {"", "$ ", "ls", "bin etc\n"},
		"bulk":         {"\x00" + noise(1<<20), noise(1 << 20)},
	}
	for mode, policy := range map[string]string{"enforce": enforcing, "observe": observing} {
		for exchangeName, exchange := range exchanges {
			for talkName, words := range talks {
				t.Run(mode+"/"+exchangeName+"/"+talkName, func(t *testing.T) {
					t.Parallel()
					f := newFixture(t)
					f.bind(policy)
					w := f.connect()
					w.ask(exchange[0])
					w.tell(exchange[1])
					for i := 0; i < len(words); i += 2 {
						w.ask(words[i])
						w.tell(words[i+1])
					}
					f.wantConnections(counts{"http1": 1, "opaque": 1})
					f.wantRequests(1)
					_ = w.client.CloseWrite()
					w.server.wantEOF()
				})
			}
		}
	}
}

func TestBytesAfterACloseDelimitedResponseAreRelayed(t *testing.T) {
	f := newFixture(t)
	w := f.connect()
	w.ask(get("/"))
	w.tell("HTTP/1.1 200 OK\r\n\r\n")
	f.wantConnections(counts{"http1": 1})
	w.ask("GET / HTTP/1.1\r\n")
	w.ask(get("/no"))
	f.wantCharged(1, 0)
}

func TestLaterMethodSplitBySilenceIsStillCharged(t *testing.T) {
	f := newFixture(t)
	w := f.connect()
	w.roundTrip()
	w.ask("GE")
	w.ask(get("/")[2:])
	w.tell(okReply)
	f.wantCharged(2, 0)
	f.wantConnections(counts{"http1": 1})
}

func TestOnlyEnforcingRejects(t *testing.T) {
	const start = "POST / HTTP/1.1\r\nHost: h\r\n"
	long := strings.Repeat("x", 3*http1.MaxHead)
	for name, c := range map[string]struct {
		request  string
		followed bool
	}{
		"two framings":   {start + "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n" + chunked(get("/")), true},
		"two hosts":      {start + "Host: other\r\n\r\n", true},
		"folded length":  {start + "Content-Length:\r\n 2\r\n\r\nab", true},
		"bare CR":        {start + "X: a\rb\r\n\r\n", true},
		"bad name":       {start + "A b: c\r\n\r\n", true},
		"huge field":     {start + "X: " + long + "\r\nContent-Length: 2\r\n\r\n\x00\x00", true},
		"huge target":    {get("/" + long), true},
		"two lengths":    {start + "Content-Length: 1\r\nContent-Length: 2\r\n\r\nab", false},
		"unknown coding": {start + "Transfer-Encoding: gzip\r\n\r\nab", false},
		"bad chunk":      {chunkedPost + "1\nx\n0\n\n", false},
		"huge, unframed": {start + "X: " + long + "\r\nContent-Length: x\r\n\r\n", false},
		"late HTTP/2":    {get("/") + http2.ClientPreface, false},
	} {
		for mode, policy := range map[string]string{"observe": observing, "no rule": unmatching} {
			t.Run(name+"/"+mode, func(t *testing.T) {
				f := newFixture(t)
				f.bind(policy)
				w := f.connect()
				w.ask(c.request)
				w.tell(okReply)
				f.wantRequests(1)
				w.roundTrip()
				if c.followed {
					f.wantRequests(2)
					f.wantConnections(counts{"http1": 1})
				} else {
					f.wantRequests(1)
					f.wantConnections(counts{"http1": 1, "opaque": 1})
				}
				if limits := f.stats().Limits; len(limits) > 0 {
					t.Errorf("limits were counted: %v", limits)
				}
			})
		}
	}
}

func TestRuleForEitherHostRejects(t *testing.T) {
	for _, hosts := range []string{"Host: guarded.test\r\nHost: h", "Host: h\r\nHost: guarded.test", "no colon\r\nHost: guarded.test"} {
		f := newFixture(t)
		f.bind(unmatching)
		w := f.connect()
		w.client.send("GET / HTTP/1.1\r\n" + hosts + "\r\n\r\n")
		w.client.wantLast(400)
		w.server.wantEOF()
		f.wantRequests(0)
	}
}
