package direct

import "testing"

// Notes pass between releases. A number here may never change.
func TestLayoutOfTheNotes(t *testing.T) {
	for _, c := range []struct {
		name  string
		start func(function, server uint32) Conn
		play  func(*story)
		want  Notes
	}{
		{"new", Start, func(*story) {}, Notes{0, 0, 5000, 0}},
		{"adopted", Adopt, func(*story) {}, Notes{0, 0, 5000, 0x08_02_00_00_00}},
		{"guessing", Adopt, func(s *story) { s.send(get) }, Notes{0, 0, 5000, 0x09_01_01_00_00}},
		{"greeted", Start, func(s *story) { s.hear("220 ready\r\n") }, Notes{0, 0, 0, 0x06_02_00_00_00}},
		{
			"upgrading", Start, func(s *story) { s.send("GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n") },
			Notes{0, 0, 5000, 0x01_01_00_01_00_00},
		},
		{
			"in a response's head", Start, func(s *story) { s.send(get); s.hear("HTTP/1.1 2") },
			Notes{0, 0, 0, 0x01_02_00_00_00},
		},
		{
			"pipelined, and in two bodies", Start, func(s *story) {
				s.send(get + "HEAD / HTTP/1.1\r\n\r\nPUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1f")
				s.hear("HTTP/1.1 200 OK\r\nContent-Length: 5000000000\r\n\r\n")
			},
			Notes{0x1f, 5000000000, 0b010<<32 | 5047, 0x01_00_01_00_03_01_04},
		},
	} {
		s := begin(t, c.start)
		c.play(s)
		if got := s.Notes(); got != c.want {
			t.Errorf("%s: the notes are %#x, want %#x", c.name, got, c.want)
		}
		var loaded Conn
		if loaded.Load(s.Next, c.want, View{}); loaded.Notes() != c.want {
			t.Errorf("%s: loaded, the notes are %#x, want %#x", c.name, loaded.Notes(), c.want)
		}
	}
}

func TestNeeds(t *testing.T) {
	s := begin(t, Start)
	expect := func(when string, want Needs) {
		t.Helper()
		if got := s.Needs(); got != want {
			t.Errorf("%s: got %+v, want %+v", when, got, want)
		}
	}
	expect("at first", Needs{Copies: true, Wanted: 5000, Prompt: true, Greeting: true})
	s.send("PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")
	expect("in a request's body", Needs{Copies: true, Wanted: 5000, Brief: true, Midway: true})
	s.send("0\r\n\r\n")
	s.hear(ok[:len(ok)-1])
	expect("in a response's body", Needs{Copies: true, Wanted: s.heard + 1})
	s.miss("k")
	s.send("GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n")
	expect("before a switch", Needs{Copies: true, Wanted: s.heard, Prompt: true, Midway: true})
	s.miss(ok)
	s.send("\r\n")
	expect("after a missed copy", Needs{})
	s.send(get + refused)
	expect("before a takeover", Needs{Copies: true, Wanted: s.heard, Brief: true, Acks: true})
}
