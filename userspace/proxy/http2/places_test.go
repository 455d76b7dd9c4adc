package http2

import (
	"testing"
	"testing/synctest"

	"golang.org/x/net/http2"
)

func TestAStreamHoldsItsPlaceUntilItsAnswerBeginsOrNeverWill(t *testing.T) {
	for name, c := range map[string]struct {
		event func(s *scene)
		left  int64
	}{
		"a head":            {func(s *scene) { s.server.headers(3, false, ":status=200") }, 1},
		"an interim head":   {func(s *scene) { s.server.headers(3, false, ":status=103") }, 2},
		"two interim heads": {func(s *scene) { s.server.headers(3, false, ":status=103"); s.server.headers(3, false, ":status=103") }, 2},
		"a head after one":  {func(s *scene) { s.server.headers(3, false, ":status=100"); s.server.headers(3, false, ":status=201") }, 1},
		"an indexed head and data": {func(s *scene) {
			s.server.headers(1, false, ":status=103")
			s.server.headers(1, false, ":status=201")
			s.server.headers(3, false, ":status=201")
			s.server.WriteData(3, false, []byte("a"))
		}, 0},
		"a whole response":   {func(s *scene) { s.server.headers(3, true, ":status=204") }, 1},
		"the request's end":  {func(s *scene) { s.client.WriteData(3, true, nil) }, 2},
		"the client's reset": {func(s *scene) { s.client.WriteRSTStream(3, http2.ErrCodeCancel) }, 1},
		"the server's reset": {func(s *scene) { s.server.WriteRSTStream(3, http2.ErrCodeCancel) }, 1},
		"GOAWAY":             {func(s *scene) { s.server.WriteGoAway(1, http2.ErrCodeNo, nil) }, 1},
		"the client's close": {func(s *scene) { s.client.conn.CloseWrite() }, 0},
		"the server's close": {func(s *scene) { s.server.conn.CloseWrite() }, 0},
	} {
		t.Run(name, func(t *testing.T) {
			play(t, func(t *testing.T, s *scene) {
				s.client.headers(1, true, ":path=/one")
				s.client.headers(3, false, ":path=/two")
				synctest.Wait()
				c.event(s)
				synctest.Wait()
				if got := s.guard.places.Load(); got != c.left {
					t.Errorf("%d places are held, want %d", got, c.left)
				}
			})
		})
	}
}
