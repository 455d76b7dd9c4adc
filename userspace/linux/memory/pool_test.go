package memory

import "testing"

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
	p.Add(&big, -400)
	take("once the big one has let go", &middling, 300, true)
}

func TestTheSmallestHolderFindsRoomWhateverTheOthersDo(t *testing.T) {
	p := NewPool()
	p.Resize(8000)
	var big, small Account
	p.Add(&big, 20_000) // as when a flood's socket queues are measured
	taken := 0
	for range 10 {
		middling := new(Account)
		for p.Add(middling, 200); p.Take(middling, 10); {
			taken += 10
		}
	}
	if taken == 0 || !p.Take(&small, 100) || taken+100 > 1000 {
		t.Errorf("the middling ones took %d of the last 1000 bytes, and the small one has %d", taken, p.Held(&small))
	}
}
