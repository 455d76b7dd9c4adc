// Package hello reads the server name and the protocols from a TLS ClientHello.
//
// The parsing is left to crypto/tls, so a ClientHello may be split over records
// in any way, and means here what it means to a Go server, except that its server
// name may end in a dot. The price is that each call allocates, and starts from the
// first byte.
package hello

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
)

// MaxSize is how many bytes are looked at, record headers included.
const MaxSize = 80 << 10

// The first two bytes of a handshake record.
const (
	recordHandshake = 0x16
	majorVersion    = 3
)

// ErrIncomplete says that more bytes are needed.
var ErrIncomplete = errors.New("the ClientHello is not complete")

var (
	errTooLarge = errors.New("the ClientHello is larger than 80 KiB")
	errSeen     = errors.New("the ClientHello has been read")
)

// Hello is what a client asks for.
type Hello struct {
	ServerName string   // in lower case and with no final dot; empty unless it is a proper host name
	Protocols  []string // offered with ALPN, in the client's order
}

// MayBeHTTP reports whether the client offers some version of HTTP, or leaves open
// what it will speak. Istio's sidecars put a prefix of their own on each name.
func (h Hello) MayBeHTTP() bool {
	return len(h.Protocols) == 0 || slices.ContainsFunc(h.Protocols, func(name string) bool {
		name = strings.TrimPrefix(name, "istio-")
		return strings.HasPrefix(name, "http/") || strings.HasPrefix(name, "h2") || name == "grpc-exp"
	})
}

// Starts reports whether data begins with the two bytes that begin a TLS
// handshake record.
func Starts(data []byte) bool {
	return len(data) >= 2 && data[0] == recordHandshake && data[1] == majorVersion
}

// MayStart reports whether data is too short for [Starts], and more bytes could satisfy it.
func MayStart(data []byte) bool {
	return len(data) == 0 || len(data) == 1 && data[0] == recordHandshake
}

// Parse parses the ClientHello at the start of data. It returns [ErrIncomplete]
// if more bytes are needed, which is never so for [MaxSize] bytes or more. Any
// other error means that data holds no ClientHello.
func Parse(data []byte) (Hello, error) {
	hello, err := read(bytes.NewReader(data), false)
	return orDotted(data, hello, err)
}

// Read is like [Parse] for a caller that can wait for more bytes. It may read
// past the ClientHello. If r ends or fails first, the error is [ErrIncomplete].
func Read(r io.Reader) (Hello, error) {
	var data bytes.Buffer
	hello, err := read(io.TeeReader(r, &data), false)
	return orDotted(data.Bytes(), hello, err)
}

// orDotted returns what read has made of data, unless a final dot made that fail.
func orDotted(data []byte, hello Hello, err error) (Hello, error) {
	if err == nil || errors.Is(err, ErrIncomplete) {
		return hello, err
	}
	d := findDot(data[:min(len(data), MaxSize)])
	if d == nil {
		return hello, err
	}
	masked := bytes.Clone(data)
	masked[d.inRecords] = mask
	return read(bytes.NewReader(masked), true)
}

func read(r io.Reader, masked bool) (Hello, error) {
	var hello Hello
	in := &source{reader: io.LimitedReader{R: r, N: MaxSize}}
	// The handshake always fails: at the latest here, before it has cost anything.
	err := tls.Server(in, &tls.Config{GetConfigForClient: func(info *tls.ClientHelloInfo) (*tls.Config, error) {
		name := info.ServerName
		if masked {
			name = strings.TrimSuffix(name, string(mask))
		}
		hello = Hello{ServerName: HostName(name), Protocols: info.SupportedProtos}
		return nil, errSeen
	}}).Handshake()
	switch {
	case errors.Is(err, errSeen):
		return hello, nil
	case !in.dry:
		return Hello{}, fmt.Errorf("no ClientHello: %w", err)
	case in.reader.N == 0:
		return Hello{}, errTooLarge
	}
	return Hello{}, ErrIncomplete
}

// HostName returns a server name in lower case and without a final dot. It returns "" for
// one that is no host name, so that it cannot pose as a path or a port.
func HostName(name string) string {
	const maxLen, letters = 253, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."
	if len(name) > maxLen || strings.Trim(name, letters) != "" {
		return ""
	}
	return strings.ToLower(strings.TrimSuffix(name, "."))
}

// source is a connection that swallows what is written to it.
type source struct {
	net.Conn // nil, since a handshake only reads and writes
	reader   io.LimitedReader
	dry      bool
}

func (s *source) Read(p []byte) (int, error) {
	n, err := s.reader.Read(p)
	s.dry = n == 0 && err != nil
	return n, err
}

func (*source) Write(p []byte) (int, error) { return len(p), nil }
