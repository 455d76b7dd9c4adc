package direct

import (
	"sync"

	"egress-guard/policy"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/trace"
)

// noPlaces gives every call a place that is over budget. So its caller may lack one
// for exactly as long as any is out.
var noPlaces = sync.OnceValues(func() (*policy.Policy, error) {
	const text = `{cgroup: /fn, mode: observe, rules: [{matches: ".*", ttl: 60, budget: {local: 9999, global: 9999, concurrent: 0}}]}`
	return policy.Parse("fn.yaml", []byte(text))
})

func (w *world) takePlace() decide.Place {
	if w.caller == nil {
		p, err := noPlaces()
		w.require(err == nil, "%v", err)
		w.caller = decide.New(decide.Options{Limiter: limiter.NewTable(1)}).NewCaller("/fn")
		w.caller.Bind(policy.Selection{Policy: p, Function: "fn"})
	}
	return w.caller.DecideRequest([]byte("http://a.test/"), trace.ID{}, header.Fields{}).Place
}

// checkPlaces checks that no call keeps its place once its whole response has been
// read, and that none loses it before its response has begun.
func (w *world) checkPlaces(c *Conn) {
	held := c.Places.Len()
	if w.awaited == nil && w.caller != nil {
		w.require(w.caller.MayLackPlace() == (held > 0), "the connection has %d places, and the budget differs", held)
	}
	if c.Phase > Frozen || c.responses.trust == blind {
		w.require(held == 0, "%d places are held on a connection that is not followed", held)
		return
	}
	if c.responses.trust != sure || w.misled || w.greeting > 0 {
		return
	}
	heard, unbegun, unended := w.server.offset(c.responses.heard), 0, 0
	for _, e := range w.exchanges[:w.passedCalls(w.function.offset(c.Next))] {
		if e.placeless {
			continue
		}
		if heard <= max(e.answerStart, e.interimEnd) {
			unbegun++
		}
		if heard < e.answerEnd {
			unended++
		}
	}
	if c.decided != nil && c.decided.Forward() { // it waits for the takeover
		unbegun, unended = unbegun+1, unended+1
	}
	w.require(held <= max(unended, unbegun), "%d places are held, and %d calls are open", held, unended)
	w.require(held >= unbegun || w.successors > 0 || w.adoptions > 0, "%d places are held, and %d calls wait", held, unbegun)
}
