package proxy

import (
	"egress-guard/userspace/decide"
	"egress-guard/userspace/wire/http1"
)

// Resume says how far a connection had come when it was handed to the proxy.
// The zero value is a connection on which nothing has been said.
type Resume struct {
	// Established says that a request has passed, and that the connection has
	// been counted as http1.
	Established bool
	// Greeted says that the server spoke before any request, and that the
	// function has had those bytes.
	Greeted bool
	// Opaque says that the connection has been counted as opaque already.
	Opaque bool

	// Open has the forwarded requests whose responses have not ended, oldest
	// first. Only the last may be waiting to switch protocols, and never to h2c
	// or to a tunnel.
	Open []http1.Asked
	// Response is the scanner's state at the next byte from the server.
	Response http1.Response
	// Unsure says that it is not known where the server's responses end. Open
	// and Response then mean nothing.
	Unsure bool

	// Body is the rest of the last request's body, at the client's next byte.
	// That request is the last of Open, unless it has been answered.
	Body http1.Body
	// Decided, if not nil, is the decision on the next request head, or the refusal of the
	// next TLS ClientHello. It has been counted already, and the proxy only carries it out.
	Decided *decide.Decision

	// Places are those of Open and of Decided, and the proxy's to return.
	Places decide.Places
	// CatchUp, if not nil, has the places returned of all calls on other connections
	// whose answers the function has had.
	CatchUp func()
}

// resume puts a new session in the middle of a connection.
func (s *session) resume(from *Resume) {
	s.established.Store(from.Established)
	s.greeted.Store(from.Greeted)
	s.relayed = from.Greeted

	s.body = from.Body
	if !s.body.Done() {
		s.strict = s.enforces(nil, nil) // the request's URL is not known here
	}

	if from.Unsure || len(from.Open) == 0 && from.Response.Started() {
		s.unsure.Store(true)
	} else {
		for _, asked := range from.Open {
			s.expect(asked, decide.Place{})
		}
		s.queue.places = from.Places.Take()
		s.response = from.Response
		if !s.response.Body.Done() {
			s.beginBody(from.Open[0])
		}
	}
	from.Places.ReturnAll()
	if from.Decided != nil {
		s.queue.claim()
	}
}
