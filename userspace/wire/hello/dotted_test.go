package hello

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"reflect"
	"testing"
	"testing/iotest"
)

// dottedFlight is firstFlight with a dot after the name, which Go would not send.
func dottedFlight(name string, protocols ...string) []byte {
	return bytes.Replace(firstFlight(name+"x", protocols...), []byte(name+"x"), []byte(name+"."), 1)
}

func TestAFinalDotIsDropped(t *testing.T) {
	want := Hello{ServerName: "api.test", Protocols: []string{"h2"}}
	record := dottedFlight("API.test", want.Protocols...)
	for _, data := range [][]byte{record, inRecords(record, 1), inRecords(record, 7), inRecords(record, 200)} {
		sent := bytes.Clone(data)
		if got, err := Parse(data); err != nil || !reflect.DeepEqual(got, want) || !bytes.Equal(data, sent) {
			t.Errorf("Parse: got %v, %v; want %v, and the bytes unchanged", got, err, want)
		}
		if got, err := Read(bytes.NewReader(data)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("Read: got %v, %v; want %v", got, err, want)
		}
		if _, err := Parse(data[:len(data)-1]); !errors.Is(err, ErrIncomplete) {
			t.Errorf("without the last byte: %v", err)
		}
	}
}

// No Go client can finish this handshake, so tests/outside has Node do that. Here the
// server gets as far as to ask for its certificate.
func TestADottedNameIsServed(t *testing.T) {
	data, errAsked := inRecords(dottedFlight("api.test"), 50), errors.New("asked for a certificate")
	config := &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return nil, errAsked }}
	conn := &source{reader: io.LimitedReader{R: iotest.HalfReader(bytes.NewReader(data)), N: MaxSize}}
	if err := Server(conn, data, config).Handshake(); !errors.Is(err, errAsked) {
		t.Errorf("the handshake ended with %v", err)
	}
}

func TestOnlyTheMessageIsUnmasked(t *testing.T) {
	d := findDot(dottedFlight("api.test"))
	parsed := bytes.Clone(d.message)
	parsed[d.dot] = mask
	formats := parsed[d.formats : d.formats+1]
	for _, elsewhere := range [][]byte{nil, bytes.Clone(formats)} {
		if err := d.unmask(elsewhere); !errors.Is(err, errCannotUnmask) {
			t.Errorf("formats that are no slice of the message: %v", err)
		}
	}
	if err := d.unmask(formats); err != nil || !bytes.Equal(parsed, d.message) {
		t.Errorf("the dot is not back: %v", err)
	}
}

func TestFormatsThatEndTheMessageProveNothing(t *testing.T) {
	d := findDot(dottedFlight("api.test"))
	d.message = d.message[:d.formats+1]
	other := make([]byte, len(d.message))
	other[d.formats] = d.message[d.formats]
	if err := d.unmask(other[d.formats:]); !errors.Is(err, errCannotUnmask) || other[d.dot] != 0 {
		t.Errorf("got %v, and %q in memory that is not the message", err, other[d.dot])
	}
}
