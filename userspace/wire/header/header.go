// Package header looks up a request's header fields by name, in the same way for
// HTTP/1 and HTTP/2.
//
// The parsers pick out the few fields that every request needs. Any other is
// searched for here, when a policy asks for it. So each lookup reads the whole
// head again, and a policy that asks for nothing pays nothing.
package header

import (
	"bytes"
	"iter"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/net/http2/hpack"
)

// Fields is a view of one request's header fields. It is valid for as long as
// what it was made from. The zero value has no fields.
type Fields struct {
	lines   []byte
	decoded []hpack.HeaderField
}

// Lines returns the fields in the lines that follow an HTTP/1 request line.
func Lines(lines []byte) Fields { return Fields{lines: lines} }

// Decoded returns the fields of an HTTP/2 header block.
func Decoded(fields []hpack.HeaderField) Fields { return Fields{decoded: fields} }

// IsZero reports whether f is the zero value, which stands for a call that was not read.
func (f Fields) IsZero() bool { return f.lines == nil && f.decoded == nil }

// Clone returns fields that stay valid.
func (f Fields) Clone() Fields { return Fields{bytes.Clone(f.lines), slices.Clone(f.decoded)} }

// Size returns about how many bytes a clone keeps in memory.
func (f Fields) Size() int {
	size := len(f.lines)
	for _, field := range f.decoded {
		size += int(field.Size())
	}
	return size
}

// Values yields the value of each field of that name, in order and without the
// white space around it. The values must not be changed. HTTP/2's :authority
// counts as Host. Of a folded HTTP/1 field, only the first line is read.
func (f Fields) Values(name string) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for rest := f; ; {
			value, found := rest.next(name)
			if !found || !yield(Trim(value)) {
				return
			}
		}
	}
}

// First returns the first of [Fields.Values], or nil.
func (f Fields) First(name string) []byte {
	value, _ := f.next(name)
	return Trim(value)
}

// next moves f past the first field of that name, and returns its value.
func (f *Fields) next(name string) (value []byte, found bool) {
	for len(f.lines) > 0 {
		var line []byte
		line, f.lines, _ = bytes.Cut(f.lines, []byte{'\n'})
		if len(line) > len(name) && line[len(name)] == ':' && bytes.EqualFold(line[:len(name)], view(name)) {
			return line[len(name)+1:], true
		}
	}
	for len(f.decoded) > 0 {
		field := f.decoded[0]
		f.decoded = f.decoded[1:]
		if field.Name == ":authority" {
			field.Name = "host"
		}
		if len(field.Name) == len(name) && strings.EqualFold(field.Name, name) {
			return view(field.Value), true
		}
	}
	return nil, false
}

// Trim cuts the white space off both ends of a value, or of a part of one.
func Trim(value []byte) []byte { return bytes.Trim(value, " \t\r") }

// view returns the bytes of s without copying them, so they must not be changed.
func view(s string) []byte { return unsafe.Slice(unsafe.StringData(s), len(s)) }
