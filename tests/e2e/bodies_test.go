package e2e

import (
	"fmt"
	"strings"

	"egress-guard/tests/rig"
)

// decoy is body text that looks like the end of one message and the start of
// others, to mislead a reader that has lost its place.
const decoy = plainGet + "0\r\n\r\n" + plainOK + "\r\n0\r\n\r\n"

// decoys returns at least size bytes of decoy.
func decoys(size int) string { return strings.Repeat(decoy, size/len(decoy)+1) }

// A framing turns the parts of a body into a head's field and the bytes to send.
type framing func(parts ...string) (field, body string)

var framings = map[string]framing{"sized": sized, "chunked": chunked}

func sized(parts ...string) (field, body string) {
	body = strings.Join(parts, "")
	return fmt.Sprintf("Content-Length: %d\r\n", len(body)), body
}

func chunked(parts ...string) (field, body string) {
	var chunks strings.Builder
	for _, part := range parts {
		fmt.Fprintf(&chunks, "%x\r\n%s\r\n", len(part), part)
	}
	return "Transfer-Encoding: chunked\r\n", chunks.String() + "0\r\n\r\n"
}

// request returns a POST of a new trace.
func (f framing) request(parts ...string) string {
	field, body := f(parts...)
	return tracedRequest("POST", rig.NewTrace(), field) + body
}

func (f framing) response(parts ...string) string {
	field, body := f(parts...)
	return "HTTP/1.1 200 OK\r\n" + field + "\r\n" + body
}

// halves cuts a message in its body, so that the second half starts like a request.
func halves(message string) (first, second string) {
	middle := len(message) / 2
	middle += strings.Index(message[middle:], decoy)
	return message[:middle], message[middle:]
}
