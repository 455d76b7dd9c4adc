package http1

import (
	"errors"
	"testing"
)

func TestMeasureHead(t *testing.T) {
	for _, c := range []struct {
		head  string
		asked Asked
		final bool
	}{
		{ok + "Content-Length: 3\r\n\r\n", AskedPlain, true},
		{"\r\nHTTP/1.1 204\n\n", AskedPlain, true},
		{ok + "\r\n", AskedUpgrade, true},
		{ok + "\r\n", AskedConnect, false},
		{"HTTP/1.1 100 Continue\r\n\r\n", AskedPlain, false},
		{"HTTP/1.1 101 Yes\r\n\r\n", AskedUpgrade, false},
	} {
		if n, final, err := MeasureHead([]byte(c.head+ok), c.asked); n != len(c.head) || final != c.final || err != nil {
			t.Errorf("%q: %d, %v, %v", c.head, n, final, err)
		}
		for n := range len(c.head) {
			if _, _, err := MeasureHead([]byte(c.head[:n]), c.asked); !errors.Is(err, ErrIncomplete) {
				t.Errorf("%q: %v", c.head[:n], err)
			}
		}
	}
	if _, _, err := MeasureHead([]byte("ICY"), AskedPlain); !errors.Is(err, ErrNotHTTP) {
		t.Errorf("another protocol: %v", err)
	}
}

func TestAppendClosing(t *testing.T) {
	const closing = "Connection: close\r\n"
	for head, want := range map[string]string{
		ok + "\r\n":                  ok + closing + "\r\n",
		"\nHTTP/1.0 200\nA: 1\n\n":   "\nHTTP/1.0 200\nA: 1\n" + closing + "\n",
		ok + closing + "\r\n":        ok + closing + "\r\n",
		ok + "X-Connection: 1\r\n\n": ok + "X-Connection: 1\r\n" + closing + "\n",

		ok + "CONNECTION:\r\n keep-alive\r\nA: 1\r\n 2\r\nKeep-Alive: timeout=5\r\n\r\n": ok + "A: 1\r\n 2\r\n" + closing + "\r\n",
	} {
		if got := AppendClosing([]byte("x"), []byte(head)); string(got) != "x"+want {
			t.Errorf("%q: got %q, want %q", head, got[1:], want)
		}
	}
}
