package hello

import (
	"bytes"
	"crypto/tls"
	"errors"
	"net"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
)

// firstFlight returns the ClientHello of a Go client, in one record.
func firstFlight(name string, protocols ...string) []byte {
	near, far := net.Pipe()
	defer far.Close()
	go tls.Client(near, &tls.Config{ServerName: name, NextProtos: protocols}).Handshake()
	buf := make([]byte, 4096)
	n, _ := far.Read(buf)
	return buf[:n]
}

// inRecords splits a message of one record over records of the given size.
func inRecords(record []byte, size int) (records []byte) {
	for part := range slices.Chunk(record[5:], size) {
		records = append(append(records, recordHandshake, majorVersion, 1, 0, byte(len(part))), part...)
	}
	return records
}

func TestStarts(t *testing.T) {
	for data, want := range map[string][2]bool{
		"": {false, true}, "\x16": {false, true}, "\x16\x03": {true, false}, "\x16\x03\x01": {true, false},
		"\x16\x02": {}, "\x17\x03": {}, "G": {},
	} {
		if got := [2]bool{Starts([]byte(data)), MayStart([]byte(data))}; got != want {
			t.Errorf("%q: Starts and MayStart are %v, want %v", data, got, want)
		}
	}
}

func TestHelloHoweverSplit(t *testing.T) {
	want := Hello{ServerName: "api.test", Protocols: []string{"h2", "http/1.1"}}
	record := firstFlight("API.test", want.Protocols...)
	for _, data := range [][]byte{record, inRecords(record, 200)} {
		for n := range data {
			if _, err := Parse(data[:n]); !errors.Is(err, ErrIncomplete) {
				t.Fatalf("%d of %d bytes: %v", n, len(data), err)
			}
		}
		if got, err := Parse(append(data, "early data"...)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %v, %v; want %v", got, err, want)
		}
	}
}

func TestServerNameIsAHostNameOrEmpty(t *testing.T) {
	for _, name := range []string{"a.test/free?", "a.test:1", "\u212a.test", "192.0.2.1", strings.Repeat("a", 254)} {
		if got, err := Parse(firstFlight(name)); err != nil || got.ServerName != "" {
			t.Errorf("%q: %v, %v", name, got, err)
		}
	}
}

var noHellos = map[string]string{
	"HTTP":            "GET / HTTP/1.1\r\n",
	"another message": "\x16\x03\x01\x00\x04\x63\x00\x00\x00",
	"empty":           "\x16\x03\x01\x00\x04\x01\x00\x00\x00",
	"huge":            "\x16\x03\x01\x00\x04\x01\xff\xff\xff",
}

func TestWhatIsNoHello(t *testing.T) {
	check := func(name, data string) {
		if _, err := Parse([]byte(data)); err == nil || errors.Is(err, ErrIncomplete) {
			t.Errorf("%s: %v", name, err)
		}
	}
	for name, data := range noHellos {
		check(name, data)
	}
	check("endless records", ("\x16\x03\x01\x00\x04\x01\x00\xff\xff" + strings.Repeat("\x16\x03\x01\x00\x01x", MaxSize))[:MaxSize])
}

// FuzzParse checks that a verdict does not depend on how the bytes arrive, that
// more bytes never change one, and that a server name is safe to put in a URL.
func FuzzParse(f *testing.F) {
	record := firstFlight("API.test", "h2")
	f.Add(record, uint16(100))
	f.Add(inRecords(record, 7), uint16(9))
	f.Add(inRecords(dottedFlight("a.test"), 7), uint16(9))
	for _, data := range noHellos {
		f.Add([]byte(data), uint16(5))
	}
	safe := regexp.MustCompile(`^[a-z0-9_.-]{0,253}$`)
	f.Fuzz(func(t *testing.T, data []byte, cut uint16) {
		whole, wholeErr := Parse(data)
		if !safe.MatchString(whole.ServerName) {
			t.Fatalf("the server name is %q", whole.ServerName)
		}
		same := func(got Hello, err error) bool {
			return reflect.DeepEqual(got, whole) && (err == nil) == (wholeErr == nil) &&
				errors.Is(err, ErrIncomplete) == errors.Is(wholeErr, ErrIncomplete)
		}
		if got, err := Read(iotest.OneByteReader(bytes.NewReader(data))); !same(got, err) {
			t.Fatalf("whole: %v, %v; byte by byte: %v, %v", whole, wholeErr, got, err)
		}
		if got, err := Parse(data[:min(int(cut), len(data))]); !errors.Is(err, ErrIncomplete) && !same(got, err) {
			t.Fatalf("whole: %v, %v; the first %d bytes: %v, %v", whole, wholeErr, cut, got, err)
		}
	})
}

func TestMayBeHTTP(t *testing.T) {
	for offer, want := range map[string]bool{
		"": true, "h2": true, "http/1.0": true, "postgresql http/1.1": true, "grpc-exp": true, "istio-peer-exchange istio-h2": true,
		"postgresql": false, "mqtt x-amzn-mqtt-ca": false, "tds/8.0": false, "istio-peer-exchange istio": false,
	} {
		if got := (Hello{Protocols: strings.Fields(offer)}).MayBeHTTP(); got != want {
			t.Errorf("%q: got %v", offer, got)
		}
	}
}

func TestHostName(t *testing.T) {
	for name, want := range map[string]string{
		"API.test": "api.test", "api.test.": "api.test", "": "",
		"other.test/api.test": "", "api.test@other.test": "", "api.test:8443": "",
	} {
		if got := HostName(name); got != want {
			t.Errorf("%q gives %q, want %q", name, got, want)
		}
	}
}
