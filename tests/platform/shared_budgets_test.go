//go:build platform

package platform

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"testing"

	"egress-guard/tests/rig"
)

func TestConcurrentAndInheritedWithAStoreInHTTP1AndHTTP2(t *testing.T) {
	t.Parallel()
	const places = 10
	limits := fmt.Sprintf("local: %d, global: 1000, concurrent: %d", local, places)
	p := Start(t, Config{
		Policy: rig.Policy("loop", Cgroup("?"), limits, Inspect), CA: true, Store: true,
		MorePolicies: map[string]string{"heirs.yaml": rig.Policy("", Cgroup("*here"), limits, "traces: inherited", Inspect)},
		Functions: []Function{
			{Name: "a", Runtime: Deno}, {Name: "b", Runtime: Deno, Node: 1},
			{Name: "here", Runtime: Deno, Errands: true}, {Name: "there", Runtime: Deno, Errands: true, Node: 1},
		},
	})
	api := p.network.Remote().Serve(80, nil)

	for _, over := range []Transport{HTTP, InspectedHTTPS} {
		t.Run("each node has its own places, to "+string(over), func(t *testing.T) {
			for range 2 { // the first loop has given them all back
				loop := p.For(t).Run(Loop{Through: ab, Shape: Waiting, Over: over})
				rig.Equal(t, "calls that passed", loop.Passed(), 2*places)
				wantRefusals(t, loop, "concurrent")
			}
		})
	}

	t.Run("an inherited trace has one budget on all nodes", func(t *testing.T) {
		trace, user := inNewTrace(), p.For(t).User()
		errand := Errand{URL: api.URL, Calls: local - 5, InTurn: true}
		first, err := user.Send("here", trace, errand)
		rig.Check(t, err)
		rig.Equal(t, "calls on the first node", first.Passed(), errand.Calls)
		second, err := user.Send("there", trace, errand)
		rig.Check(t, err)
		wantEndAtLocal(t, second, 5)
	})

	t.Run("a request that comes in HTTP/2 passes its trace to calls in HTTP/2", func(t *testing.T) {
		client := clientOn(t, p.users)
		client.Transport.(*http.Transport).Protocols = new(http.Protocols)
		client.Transport.(*http.Transport).Protocols.SetUnencryptedHTTP2(true)
		body, err := json.Marshal(Errand{URL: urlOf(InspectedHTTPS, "b"), Calls: local + 1, InTurn: true})
		rig.Check(t, err)
		for range 2 { // the second stream has a trace of its own
			request, err := http.NewRequest(http.MethodPost, "http://"+p.instance("here").container.Host.Addr(publicPort), bytes.NewReader(body))
			rig.Check(t, err)
			request.Header = inNewTrace()
			var outcome Outcome
			rig.Check(t, json.Unmarshal([]byte(send(t, client, request).Body), &outcome.Calls))
			wantEndAtLocal(t, outcome, local)
		}
	})
}
