package arrivals

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"egress-guard/loader"
	"egress-guard/userspace/wire/trace"
)

const (
	appCgroup     = 7
	sidecarCgroup = 8
	clientHello   = "\x16\x03\x01\x00\x05hello"
)

var epoch = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

func idOf(n int) (id trace.ID) {
	id[0] = 1
	binary.BigEndian.PutUint64(id[8:], uint64(n))
	return id
}

// head returns a request head that carries the nth id.
func head(n int, fields ...string) string {
	fields = append(fields, fmt.Sprintf("traceparent: 00-%s-00f067aa0ba902b7-01", idOf(n)))
	return "POST / HTTP/1.1\r\nHost: a\r\n" + strings.Join(fields, "\r\n") + "\r\n\r\n"
}

func testLedger() *ledger { return newWorld().ledger }

// A peer sends in order to the ledgers that are looking at the moment.
type peer struct {
	flow    loader.InboundFlow
	seq     uint32
	ledgers []*ledger
}

func newPeer(port int, ledgers ...*ledger) *peer {
	return &peer{seq: math.MaxUint32 - 20, ledgers: ledgers, flow: loader.InboundFlow{
		Cgroup:      appCgroup,
		Source:      netip.AddrPortFrom(netip.MustParseAddr("10.0.0.1"), uint16(port)),
		Destination: netip.MustParseAddrPort("10.0.0.2:80"),
	}}
}

func (p *peer) open() *peer { return p.emit(loader.InboundSegment{Opens: true}) }

func (p *peer) send(text string) *peer {
	return p.emit(loader.InboundSegment{Length: uint32(len(text)), Payload: []byte(text)})
}

// omit sends bytes that the kernel does not copy.
func (p *peer) omit(n uint32) *peer { return p.emit(loader.InboundSegment{Length: n}) }

// lose sends bytes of which the kernel says nothing.
func (p *peer) lose(n uint32) *peer {
	p.seq += n
	return p
}

func (p *peer) emit(segment loader.InboundSegment) *peer {
	segment.Flow, segment.Seq, segment.Expected = p.flow, p.seq, p.seq
	for _, l := range p.ledgers {
		l.observe(&segment, epoch)
	}
	p.seq += segment.Length
	return p
}

func check(t *testing.T, l *ledger, ids []int, reasons ...reason) {
	t.Helper()
	for _, n := range ids {
		if !l.ids.renew(idOf(n), epoch) {
			t.Errorf("id %d is not known", n)
		}
	}
	if l.ids.len() != len(ids) {
		t.Errorf("%d ids are known, want %d", l.ids.len(), len(ids))
	}
	if got := l.doubts.about(appCgroup, epoch); !slices.Equal(got, reasons) {
		t.Errorf("reasons = %v, want %v", got, reasons)
	}
}

func TestConnections(t *testing.T) {
	nested := head(9)
	for name, c := range map[string]struct {
		story   func(p *peer)
		ids     []int
		reasons []reason
	}{
		"keep-alive, with an empty line between": {
			func(p *peer) { p.open().send(head(1)).send("\r\n").send(head(2) + head(3)) }, []int{1, 2, 3}, nil,
		},
		"a head that never ends": {func(p *peer) { p.open().send(strings.TrimSuffix(head(1), "\r\n")) }, nil, nil},
		"a body that looks like a request": {
			func(p *peer) { p.open().send(head(1, fmt.Sprint("Content-Length: ", len(nested)))).send(nested) }, []int{1}, nil,
		},
		"a body that is left out": {
			func(p *peer) {
				p.open().send(head(1, "Content-Length: 6000000000"))
				for range 100 {
					p.omit(60_000_000)
				}
				p.send(head(2))
			}, []int{1, 2}, nil,
		},
		"a head that is left out": {
			func(p *peer) { p.open().omit(100).send(head(2)) }, []int{2}, []reason{reasonLost},
		},
		"a head that is lost": {
			func(p *peer) { p.open().send(head(1)).lose(100).send(head(2)) }, []int{1, 2}, []reason{reasonLost},
		},
		"a head that is too large": {
			func(p *peer) { p.open().send(head(1, "Cookie: "+strings.Repeat("x", 64<<10))) }, nil, []reason{reasonNotHTTP},
		},
		"ports used again": {
			func(p *peer) { p.open().send("GET /unfinished").lose(1000).open().send(head(1)) }, []int{1}, nil,
		},
		"an older connection, between requests": {func(p *peer) { p.send(head(1)) }, []int{1}, nil},
		"an older connection, within a head": {
			func(p *peer) { p.send(head(1)[20:]).send(head(2)) }, []int{2}, []reason{reasonOlder},
		},
		"an older connection, overtaken": {
			func(p *peer) { p.send(head(2)).lose(-uint32(2 * len(head(1)))).send(head(1)) }, []int{2}, []reason{reasonOlder},
		},
		"a TLS probe": {func(p *peer) { p.open().send(clientHello[:7]).send(clientHello[7:]) }, nil, nil},
		"TLS":         {func(p *peer) { p.open().send(clientHello).send(head(1)) }, nil, []reason{reasonTLS}},
		"HTTP/2": {func(p *peer) {
			p.open().send("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").emit(loader.InboundSegment{Closes: true})
		}, nil, nil},
		"Redis": {func(p *peer) { p.open().send("*1\r\n$4\r\nPING\r\n") }, nil, []reason{reasonNotHTTP}},
		"an upgrade that is declined": {
			func(p *peer) { p.open().send(head(1, "Upgrade: h2c")).send(head(2)) }, []int{1, 2}, nil,
		},
		"a WebSocket": {
			func(p *peer) { p.open().send(head(1, "Upgrade: websocket")).send("\x81\x80mask") }, []int{1}, []reason{reasonUpgraded},
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := testLedger()
			c.story(newPeer(1, l))
			check(t, l, c.ids, c.reasons...)

			later := epoch.Add(Retention + generationSpan)
			if got := l.doubts.about(appCgroup, later); len(got) > 0 {
				t.Errorf("%v outlasts every id that it could hide", got)
			}
			l.expire(later)
			if len(l.flows)+l.buffered+l.ids.len()+len(l.doubts.until) != 0 {
				t.Errorf("not all is freed: %+v", l)
			}
		})
	}
}

func TestKernelIsToldOfLargeBodies(t *testing.T) {
	w := newWorld()
	p := newPeer(1, w.ledger).open().send(head(1, "Content-Length: 5") + "small").send(head(2, "Content-Length: 1000000"))
	body := p.seq
	p.omit(500_000).omit(500_000)
	if want := []loader.Order{{From: body, Length: 1_000_000}, {}}; !slices.Equal(w.orders, want) {
		t.Errorf("orders = %v, want %v", w.orders, want)
	}
}

func TestOnlyACgroupBehindASidecarIsSparedItsDoubts(t *testing.T) {
	l := testLedger()
	outside := newPeer(1, l)
	outside.flow.Cgroup = sidecarCgroup
	outside.open().send(clientHello).send("secret")
	newPeer(2, l).open().send(head(1))
	check(t, l, []int{1}, reasonTLS)

	sidecar := newPeer(3, l)
	sidecar.flow.Source = netip.MustParseAddrPort("127.0.0.6:3")
	sidecar.open().send(head(2))
	check(t, l, []int{1, 2})
	if got := l.doubts.about(sidecarCgroup, epoch); !slices.Equal(got, []reason{reasonTLS}) {
		t.Errorf("the sidecar's own reasons = %v", got)
	}

	newPeer(4, l).open().send(clientHello).send("secret")
	check(t, l, []int{1, 2}, reasonTLS)
}

func TestAUnixListenerIsADoubtUntilAnIDComesOverTCP(t *testing.T) {
	l := testLedger()
	l.noteUnixAndTCP(appCgroup, epoch)
	p := newPeer(1, l).open().send("GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n")
	check(t, l, nil, reasonUnixAndTCP)
	p.send(head(1))
	check(t, l, []int{1})
	l.noteUnixAndTCP(appCgroup, epoch)
	check(t, l, []int{1})

	successor := testLedger()
	successor.noteUnixAndTCP(appCgroup, epoch)
	successor.restore(l.snapshot(epoch), true, epoch)
	check(t, successor, []int{1})
}

func TestAFunctionThatDoesNotListenYetIsSoonSurveyedAgain(t *testing.T) {
	if starting, serving := surveyLife(false, time.Millisecond), surveyLife(true, time.Millisecond); starting != 100*time.Millisecond || serving != 30*time.Second {
		t.Errorf("a survey lasts %v without a listener, and %v with one", starting, serving)
	}
}

func TestMemoryIsBounded(t *testing.T) {
	l := testLedger()
	upload := newPeer(0, l).open().send(head(1, "Content-Length: 10"))
	for port := range 2 * maxFlows {
		newPeer(1+port, l).open()
	}
	if len(l.flows) > maxFlows {
		t.Errorf("%d flows", len(l.flows))
	}
	upload.send("0123456789" + head(2))
	check(t, l, []int{1, 2})

	for port := range 100 {
		newPeer(1+port, l).lose(1).open().send("GET /" + strings.Repeat("x", 60_000))
	}
	if l.buffered > maxBuffered {
		t.Errorf("%d bytes are buffered", l.buffered)
	}
	check(t, l, []int{1, 2}, reasonLost)
}

func TestIDsLastForRetentionAfterTheirLastUse(t *testing.T) {
	var set idSet
	set.add(idOf(0), epoch)
	arrived := epoch.Add(generationSpan - time.Second)
	set.add(idOf(1), arrived)
	used := arrived.Add(Retention)
	if !set.renew(idOf(1), used) || !set.renew(idOf(1), used.Add(Retention)) {
		t.Error("an id was forgotten early")
	}
	if set.renew(idOf(0), epoch.Add(Retention+generationSpan)) {
		t.Error("an unused id was kept")
	}
}

func TestABusyFunctionKeepsItsIDsAcrossAnUpgrade(t *testing.T) {
	const count = 1000 * int(Retention/time.Second)
	old, successor := testLedger(), testLedger()
	for n := range count {
		old.ids.add(idOf(n), epoch)
	}
	successor.restore(old.snapshot(epoch), true, epoch)
	for n := 0; n < count; n += 1000 {
		if !successor.ids.renew(idOf(n), epoch) || successor.ids.renew(idOf(count+n), epoch) {
			t.Fatalf("id %d is not known, or id %d is", n, count+n)
		}
	}
	if reasons := successor.doubts.about(appCgroup, epoch); len(reasons) > 0 {
		t.Errorf("reasons = %v", reasons)
	}
}

func TestPastTheLimitTheIdlestIDsGo(t *testing.T) {
	var set idSet
	set.add(idOf(0), epoch)
	set.add(idOf(1), epoch)
	full := generation{fingerprints: make([]uint32, generationSize), expires: epoch.Add(Retention + generationSpan)}
	for range MaxIDs / generationSize {
		set.insert(full)
		set.renew(idOf(1), epoch)
	}
	if set.len() > MaxIDs || set.renew(idOf(0), epoch) || !set.renew(idOf(1), epoch) {
		t.Errorf("of %d ids, the idle one is kept or the busy one is not", set.len())
	}
}

func TestUpgrade(t *testing.T) {
	upload := head(1, "Content-Length: 9")
	for name, c := range map[string]struct {
		// What arrives for the old agent, for both, for the new one before it
		// has the snapshot, and for it afterwards.
		parts   [4]string
		ids     []int
		reasons []reason
	}{
		"idle":                   {[4]string{head(1), "", "", head(2)}, []int{1, 2}, nil},
		"busy":                   {[4]string{head(1), head(2), head(3), head(4)}, []int{1, 2, 3, 4}, nil},
		"within a body":          {[4]string{upload, "123", "456", "789" + head(2)}, []int{1, 2}, nil},
		"within a silent body":   {[4]string{upload, "", "", "123456789" + head(2)}, []int{1, 2}, nil},
		"a head ends in overlap": {[4]string{head(1)[:20], head(1)[20:], head(2), ""}, []int{1, 2}, nil},
		"a head ends before":     {[4]string{head(1)[:20], "", head(1)[20:], ""}, nil, []reason{reasonOlder}},
		"a head ends after":      {[4]string{head(1)[:20], "", "", head(1)[20:]}, nil, []reason{reasonOlder}},
		"a head behind a body":   {[4]string{upload, "", "{1234567}" + head(2), ""}, []int{1}, []reason{reasonOlder}},
		"TLS":                    {[4]string{clientHello, "a", "b", "c"}, nil, []reason{reasonTLS}},
	} {
		t.Run(name, func(t *testing.T) {
			old, successor := testLedger(), testLedger()
			p := newPeer(1, old).open().send(c.parts[0])
			successor.doubts.raise(doubt{reasonEarlier, wholeFunction}, epoch.Add(Retention))
			p.ledgers = []*ledger{old, successor}
			p.send(c.parts[1])
			saved := old.snapshot(epoch)
			p.send(c.parts[2])
			successor.restore(saved, true, epoch)
			p.send(c.parts[3])
			check(t, successor, c.ids, c.reasons...)
		})
	}
}

func TestUpgradeWithAGapKeepsTheDoubt(t *testing.T) {
	old, successor := testLedger(), testLedger()
	newPeer(1, old).open().send(head(1))
	successor.doubts.raise(doubt{reasonEarlier, wholeFunction}, epoch.Add(Retention))
	successor.restore(old.snapshot(epoch), false, epoch)
	check(t, successor, []int{1}, reasonEarlier)
}

// The fixture has id 1, a doubt for TLS, and a connection 9 bytes short of a request.
func TestSnapshotOfVersion1(t *testing.T) {
	data, err := os.ReadFile("testdata/snapshot-v1.json")
	if err != nil {
		t.Fatal(err)
	}
	var all snapshot
	if err := json.Unmarshal(data, &all); err != nil || all.Version != snapshotVersion {
		t.Fatalf("version %d: %v", all.Version, err)
	}
	l := testLedger()
	l.restore(all.Functions["a"], true, epoch)
	p := newPeer(1, l)
	p.seq = 1000
	p.send("123456789" + head(2))
	check(t, l, []int{1, 2}, reasonTLS)
}
