package hello

import (
	"bytes"
	"crypto/tls"
	"errors"
	"net"
	"unsafe"

	"golang.org/x/crypto/cryptobyte"
)

// Node sends the server name of https://api.test./ with its dot. Most servers take
// that, but crypto/tls rejects it, so it is shown a ClientHello with the dot masked.

const (
	mask = '_'

	extensionServerName   = 0
	extensionPointFormats = 11
)

var errCannotUnmask = errors.New("the server name ends in a dot, and this ClientHello cannot be answered with one")

// dotted is a ClientHello whose server name ends in a dot.
type dotted struct {
	message   []byte // without the records' headers
	dot       int    // in message
	inRecords int    // the dot's place in the stream
	formats   int    // where the point formats begin in message, or 0
}

// findDot looks at the records that begin data. It returns nil unless they hold such a ClientHello.
func findDot(data []byte) *dotted {
	const recordHeader = 5
	var (
		d         dotted
		fragments []cryptobyte.String
		body      cryptobyte.String
	)
	for records := cryptobyte.String(data); ; {
		var fragment cryptobyte.String
		if !Starts(records) || !records.Skip(3) || !records.ReadUint16LengthPrefixed(&fragment) {
			return nil
		}
		d.message, fragments = append(d.message, fragment...), append(fragments, fragment)
		if message := cryptobyte.String(d.message); message.Skip(1) && message.ReadUint24LengthPrefixed(&body) {
			d.message = d.message[:len(d.message)-len(message)]
			break
		}
	}
	d.locate(body)
	if d.dot == 0 {
		return nil
	}
	d.inRecords = d.dot
	for before := 0; before <= d.dot; fragments = fragments[1:] {
		before, d.inRecords = before+len(fragments[0]), d.inRecords+recordHeader
	}
	return &d
}

// locate finds the dot and the point formats in the message's body (RFC 8446 section 4.1.2).
func (d *dotted) locate(body cryptobyte.String) {
	const versionAndRandom = 2 + 32
	var skipped, extensions cryptobyte.String
	if !body.Skip(versionAndRandom) || !body.ReadUint8LengthPrefixed(&skipped) || // the session
		!body.ReadUint16LengthPrefixed(&skipped) || !body.ReadUint8LengthPrefixed(&skipped) || // ciphers and compression
		!body.ReadUint16LengthPrefixed(&extensions) || !body.Empty() {
		return
	}
	var kind uint16
	var value cryptobyte.String
	for extensions.ReadUint16(&kind) && extensions.ReadUint16LengthPrefixed(&value) {
		switch end := len(d.message) - len(extensions); {
		case kind == extensionServerName && bytes.HasSuffix(value, []byte(".")):
			d.dot = end - 1
		case kind == extensionPointFormats && len(value) > 1:
			d.formats = end - len(value) + 1
		}
	}
}

// Server is [tls.Server] for a client whose server name may end in a dot. unread is
// what conn will deliver first, and holds the ClientHello. Server takes config over.
func Server(conn net.Conn, unread []byte, config *tls.Config) *tls.Conn {
	if d := findDot(unread); d != nil {
		conn = &masking{Conn: conn, before: d.inRecords}
		config.GetConfigForClient = func(info *tls.ClientHelloInfo) (*tls.Config, error) {
			return nil, d.unmask(info.SupportedPoints)
		}
	}
	return tls.Server(conn, config)
}

// unmask puts the dot back in the copy of the message that crypto/tls has parsed,
// and is about to hash: both sides must hash the same bytes. The only way to that
// copy is the point formats, which are a slice of it. That is no promise of
// crypto/tls, so the rest of the message must be found behind them before anything
// is written, and TestADottedNameIsServed fails under a Go that has changed this.
// Formats that end the message have nothing behind them, so a copy would pass for them.
func (d *dotted) unmask(formats []byte) error {
	masked := bytes.Clone(d.message)
	masked[d.dot] = mask
	rest := masked[d.formats:]
	if d.formats == 0 || len(rest) <= len(formats) || !bytes.HasPrefix(formats[:cap(formats)], rest) {
		return errCannotUnmask
	}
	*(*byte)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(formats)), d.dot-d.formats)) = '.'
	return nil
}

// masking masks one byte of what is read from a connection.
type masking struct {
	net.Conn
	before int // how many bytes are to come before it; negative once it has passed
}

func (m *masking) Read(p []byte) (int, error) {
	n, err := m.Conn.Read(p)
	if m.before >= 0 {
		if m.before < n {
			p[m.before] = mask
		}
		m.before -= n
	}
	return n, err
}
