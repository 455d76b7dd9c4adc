package header

import (
	"bytes"
	"encoding/hex"
	"iter"
)

// Baggage returns the value of the first member of the W3C baggage fields that has
// this key, or nil. The value is still percent-encoded: see [AppendUnescaped].
func (f Fields) Baggage(key string) []byte {
	for list := range f.Values("baggage") {
		for member := range Split(list, ',') {
			pair, _, _ := bytes.Cut(member, []byte{';'}) // properties follow
			if name, value, ok := bytes.Cut(pair, []byte{'='}); ok && string(Trim(name)) == key {
				return Trim(value)
			}
		}
	}
	return nil
}

// Split yields the parts of a value, without the white space around each.
func Split(value []byte, separator byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for rest, more := value, true; more; {
			var part []byte
			part, rest, more = bytes.Cut(rest, []byte{separator})
			if !yield(Trim(part)) {
				return
			}
		}
	}
}

// AppendUnescaped appends text with its percent-encoding undone. A percent sign
// that begins no escape stands for itself.
func AppendUnescaped(dst, text []byte) []byte {
	for len(text) > 0 {
		var decoded [1]byte
		if len(text) >= len("%00") && text[0] == '%' {
			if _, err := hex.Decode(decoded[:], text[1:3]); err == nil {
				dst, text = append(dst, decoded[0]), text[3:]
				continue
			}
		}
		dst, text = append(dst, text[0]), text[1:]
	}
	return dst
}
