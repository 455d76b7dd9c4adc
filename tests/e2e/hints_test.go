package e2e

import (
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"testing"

	"egress-guard/loader"
	"egress-guard/tests/rig"
)

// The kernel remembers a relay by its ports alone.
func TestRelaysWithTheSamePortsAreKeptApart(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("a.yaml", rig.Policy("a", "/fn", twoEach))
	node.Start()
	var sessions []*rig.Session
	serve := func(host *rig.Host) *rig.Server {
		name := fmt.Sprint(len(sessions))
		return host.Serve(80, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, name) }))
	}
	for _, path := range []string{"/fn/a", "/fn/b"} {
		f := node.Container(path)
		rig.Check(t, f.Host.Sysctl("ipv4/ip_local_port_range", "40000 40000"))
		serve(f.Host)
		sessions = append(sessions, f.Open("127.0.0.1:80").Relay())
		sessions = append(sessions, f.Open(serve(node.Remote()).Addr).Relay())
		sessions = append(sessions, f.Open(serve(node.Remote()).Addr).Relay())
	}
	for first := range sessions {
		for second := range sessions {
			for _, i := range []int{first, second} {
				rig.Equal(t, "the server that answers", sessions[i].Get("/", rig.NewTrace()).Body, fmt.Sprint(i))
			}
		}
	}
}

// The kernel could take such a socket's packets for the old relay's.
func TestATakeoverAvoidsTheTuplesOfClosedRelays(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	agent, a := node.Start(), node.Function("/fn/a")
	a.Open(api.Addr).Relay()

	const localPort, remotePort = 40, 42 // in struct end_key
	var key, next [48]byte
	var end [16]byte
	port := func(key *[48]byte, at int) uint16 { return binary.NativeEndian.Uint16(key[at:]) }
	ends := mapOfAgent(t, agent, "ends")
	for entries := ends.Iterate(); entries.Next(&key, &end); {
		if port(&key, localPort) <= loader.LastMadeUpPort && port(&key, remotePort) > port(&next, remotePort) {
			next = key
		}
	}
	binary.NativeEndian.PutUint16(next[remotePort:], port(&next, remotePort)+1)
	closed := [16]byte{7: 0x7f}
	rig.Check(t, ends.Put(&next, &closed))

	a.Open(api.Addr).Relay()
	rig.Check(t, ends.Lookup(&next, &end))
	rig.Equal(t, "the closed relay's entry", end, closed)
}
