package memory

import (
	"testing"

	"pgregory.net/rapid"
)

func TestTheBiggestHolderIsRefusedFirst(t *testing.T) {
	p := NewPool()
	p.Resize(800)
	var big, middling, small Account
	take := func(what string, a *Account, bytes int, want bool) {
		t.Helper()
		if got := p.Take(a, bytes); got != want {
			t.Fatalf("%s: got %v, want %v", what, got, want)
		}
	}
	take("the big one", &big, 400, true)
	take("the middling one", &middling, 300, true)
	take("more for the big one", &big, 1, false)
	take("more for one with over half as much", &middling, 1, false)
	if len(p.Crowded()) > 0 {
		t.Error("crowded, with the last eighth unused")
	}

	take("the small one", &small, 100, true)
	if excess, biggest := p.Excess(); excess != 100 || biggest != 400 || len(p.Crowded()) == 0 {
		t.Errorf("the excess is %d, the biggest holds %d, and %d reports wait", excess, biggest, len(p.Crowded()))
	}
	take("past the bound", &small, 1, false)
	p.Return(&big, 400)
	take("once the big one has let go", &middling, 300, true)
}

func TestTheSmallestHolderFindsRoomWhateverTheOthersDo(t *testing.T) {
	p := NewPool()
	p.Resize(8000)
	var big, small Account
	p.Force(&big, 20_000) // as when a flood's socket queues are measured
	for range 10_000 {    // ordinary calls
		p.Take(&small, 10)
		p.Return(&small, p.Held(&small))
	}
	taken := 0
	for range 10 {
		middling := new(Account)
		for p.Force(middling, 200); p.Take(middling, 10); {
			taken += 10
		}
	}
	if taken == 0 || !p.Take(&small, 100) || taken+100 > 1000 {
		t.Errorf("the middling ones took %d of the last 1000 bytes, and the small one has %d", taken, p.Held(&small))
	}
}

func TestWhatIsTakenNeverPassesTheBound(t *testing.T) {
	rapid.Check(t, func(r *rapid.T) {
		const size = 8000
		p := NewPool()
		p.Resize(size)
		var big, queues Account
		p.Take(&big, 7000)
		accounts, taken := make([]Account, 20), p.Held(&big)
		anyAccount := rapid.Map(rapid.IntRange(0, len(accounts)-1), func(i int) *Account { return &accounts[i] })
		r.Repeat(map[string]func(*rapid.T){
			"all take": func(r *rapid.T) {
				bytes := rapid.IntRange(10, 100).Draw(r, "bytes")
				for i := range accounts {
					if p.Take(&accounts[i], bytes) {
						taken += bytes
					}
				}
			},
			"return": func(r *rapid.T) {
				a := anyAccount.Draw(r, "account")
				taken -= p.Held(a)
				p.Return(a, p.Held(a))
			},
			"move": func(r *rapid.T) {
				from := anyAccount.Draw(r, "from")
				p.Move(from, anyAccount.Draw(r, "to"), p.Held(from))
			},
			"measure": func(r *rapid.T) { p.Force(&queues, rapid.IntRange(0, size).Draw(r, "queued")-p.Held(&queues)) },
			"": func(r *rapid.T) {
				if excess, _ := p.Excess(); taken > size || excess != taken+p.Held(&queues)-7000 {
					r.Fatalf("%d bytes are taken and %d queued, and the excess is %d", taken, p.Held(&queues), excess)
				}
			},
		})
	})
}
