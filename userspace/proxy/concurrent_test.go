package proxy

import (
	"strings"
	"testing"

	"egress-guard/userspace/decide"
	"egress-guard/userspace/wire/header"
)

// onePlace returns a function that may have one call waiting.
func onePlace(t *testing.T) *fixture {
	f := newFixture(t)
	f.bind(`{key: fn, cgroup: /fn, rules: [{matches: ".*", ttl: 60, budget: {local: 99, global: 99, concurrent: 1}}]}`)
	return f
}

func TestACallIsRefusedWhileAnotherWaitsForItsHead(t *testing.T) {
	f := onePlace(t)
	first, second := f.connect(), f.connect()
	first.ask(get("/"))
	first.tell("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n")
	second.client.send(get("/"))
	resp, body := second.client.wantStatus(429)
	if resp.Header.Get("Retry-After") != "1" || !strings.Contains(body, `"budget":"concurrent"`) {
		t.Errorf("the refusal is %v %s", resp.Header, body)
	}

	first.tell("Content-Length: 2\r\n\r\n")
	second.roundTrip()
}

func TestAPlaceComesBackHoweverACallEnds(t *testing.T) {
	for name, end := range map[string]func(w *wire){
		"a response":         func(w *wire) { w.tell(okReply) },
		"a switch":           func(w *wire) { w.tell("HTTP/1.1 101 Switching Protocols\r\n\r\n") },
		"no HTTP":            func(w *wire) { w.tell("nonsense\r\n") },
		"the client's close": func(w *wire) { w.client.Close() },
		"the client's reset": func(w *wire) { w.client.reset() },
		"the server's close": func(w *wire) { w.server.Close() },
		"the server's reset": func(w *wire) { w.server.reset() },
	} {
		for _, request := range []string{get("/"), "GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"} {
			t.Run(name, func(t *testing.T) {
				f := onePlace(t)
				w := f.connect()
				w.ask(request)
				if !f.caller.MayLackPlace() {
					t.Fatal("the call has no place")
				}
				end(w)
				f.until("the place is back", func() bool { return !f.caller.MayLackPlace() })
			})
		}
	}
}

func TestPlacesPassToTheProxyInATakeover(t *testing.T) {
	f := onePlace(t)
	held := func() (places decide.Places) {
		places.Add(f.caller.DecideRequest([]byte("http://example.test/"), [16]byte{}, header.Fields{}).Place)
		return places
	}
	w, other := f.resume(Resume{Established: true, Open: onePlain, Places: held()}), f.connect()
	other.client.send(get("/"))
	other.client.wantStatus(429)
	w.tell(okReply)
	other.roundTrip()

	f.resume(Resume{Established: true, Unsure: true, Places: held()})
	f.until("the place of a call that cannot be followed is back", func() bool { return !f.caller.MayLackPlace() })

	late := held()
	f.resume(Resume{CatchUp: late.ReturnAll}).roundTrip()
}

func TestACallThatWasAllowedBeforeATakeoverIsSentAndKeepsItsPlace(t *testing.T) {
	f := onePlace(t)
	d := f.caller.DecideRequest([]byte("http://example.test/"), [16]byte{}, header.Fields{})
	var places decide.Places
	places.Add(d.Place)
	d.Place = decide.Place{}
	w, other := f.resume(Resume{Established: true, Decided: &d, Places: places}), f.connect()
	w.ask(get("/"))
	other.client.send(get("/"))
	other.client.wantStatus(429)
	w.tell(okReply)
	other.roundTrip()
	f.wantCharged(2, 1)
}
