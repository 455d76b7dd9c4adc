// Package trace reads the trace id out of W3C traceparent header fields.
//
// Give each traceparent field of one request to a [Parent], then ask it for
// the [ID]. The zero ID means untraced: no field, a malformed one, or several
// that disagree. Repeated fields that name one trace are accepted, although
// the W3C text drops them, because OpenTelemetry in Deno and Node sends the
// field twice.
//
// [From] reads the headers of other tracing systems.
package trace

import (
	"bytes"
	"encoding/hex"
	"fmt"
)

// ID is a W3C trace id. The zero ID means untraced.
type ID [16]byte

// ParseID reads a trace id as a person would paste it: 32 hex digits of either case.
func ParseID(s string) (ID, error) {
	var id ID
	if err := id.UnmarshalText([]byte(s)); err != nil {
		return ID{}, err
	}
	if id.IsZero() {
		return ID{}, fmt.Errorf("%q is not a trace id: all zeros means untraced", s)
	}
	return id, nil
}

// IsZero reports whether id means untraced.
func (id ID) IsZero() bool { return id == ID{} }

// String returns id as 32 lower-case hex digits.
func (id ID) String() string { return hex.EncodeToString(id[:]) }

// AppendHex appends id to dst as 32 lower-case hex digits.
func (id ID) AppendHex(dst []byte) []byte { return hex.AppendEncode(dst, id[:]) }

// MarshalText implements encoding.TextMarshaler.
func (id ID) MarshalText() ([]byte, error) { return id.AppendHex(nil), nil }

// UnmarshalText implements encoding.TextUnmarshaler. It accepts the zero ID.
func (id *ID) UnmarshalText(text []byte) error {
	raw, err := hex.DecodeString(string(text))
	if err != nil || len(raw) != len(id) {
		return fmt.Errorf("%q is not a trace id: want 32 hex digits, the second field of a traceparent header", text)
	}
	*id = ID(raw)
	return nil
}

// Parent collects the traceparent fields of one request, without allocating.
// The zero value is ready to use.
type Parent struct {
	id      ID
	spoiled bool
}

// Add takes the value of one traceparent field. Values that a client library
// joined with commas count as separate fields.
func (p *Parent) Add(value []byte) {
	extended := false
	for more := true; more; {
		var member []byte
		member, value, more = bytes.Cut(value, []byte{','})
		member = bytes.Trim(member, " \t")
		id := parse(member)
		switch {
		case id.IsZero() && extended:
			// The comma was part of the extra fields of a later version.
		case id.IsZero(), !p.id.IsZero() && id != p.id:
			p.spoiled = true
			return
		default:
			p.id, extended = id, len(member) > baseLen
		}
	}
}

// ID returns the trace that all the fields name, or the zero ID.
func (p *Parent) ID() ID {
	if p.spoiled {
		return ID{}
	}
	return p.id
}

// baseLen is the length of "version-traceid-parentid-flags", the whole of
// version 00 and the start of every later version.
const baseLen = 2 + 1 + 32 + 1 + 16 + 1 + 2

// parse returns the trace id of one value, or the zero ID if it is malformed.
func parse(v []byte) ID {
	if len(v) < baseLen || v[2] != '-' || v[35] != '-' || v[52] != '-' {
		return ID{}
	}
	var (
		version, flags [1]byte
		id             ID
		span           [8]byte
	)
	if !decode(version[:], v) || !decode(id[:], v[3:]) || !decode(span[:], v[36:]) || !decode(flags[:], v[53:]) {
		return ID{}
	}
	if version[0] == 0xff || span == [8]byte{} {
		return ID{}
	}
	if len(v) > baseLen && (version[0] == 0 || v[baseLen] != '-') {
		return ID{}
	}
	return id
}

// decode fills dst from the start of src. Unlike encoding/hex, and as the W3C
// grammar demands, it takes lower case only.
func decode(dst, src []byte) bool {
	all := byte(isHex)
	for i := range dst {
		hi, lo := nibble[src[2*i]], nibble[src[2*i+1]]
		dst[i] = hi<<4 | lo&0x0f
		all &= hi & lo
	}
	return all != 0
}

const isHex = 0x10

// nibble maps each lower-case hex digit to its value plus isHex.
var nibble = func() (table [256]byte) {
	for value, digit := range []byte("0123456789abcdef") {
		table[digit] = isHex | byte(value)
	}
	return table
}()
