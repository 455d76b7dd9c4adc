package trace

import (
	"bytes"
	"encoding/binary"
	"math/bits"

	"egress-guard/userspace/wire/header"
)

// A format is a tracing header other than traceparent.
type format struct {
	name string
	// read returns the trace of one value, or the zero ID if it names none.
	read func(value []byte) ID
}

const (
	amazonHeader  = "x-amzn-trace-id"
	datadogHeader = "x-datadog-trace-id"
)

var formats = [...]format{
	{"b3", readB3},
	{"x-b3-traceid", readB3TraceID},
	{"uber-trace-id", readJaeger},
	{amazonHeader, readAmazon},
	{"x-cloud-trace-context", readGoogle},
	{datadogHeader, readDatadog},
	{"sentry-trace", readSentry},
}

// The number of hex digits in an id of 64 bits, and in one of 128.
const (
	shortDigits = 16
	longDigits  = 32
)

// From returns the trace of the first of the named headers that holds one, or the
// zero ID. The names are in lower case. An id of 64 bits is padded with zeros on
// the left, as it is when it becomes a traceparent.
func From(fields header.Fields, names []string) ID {
	for _, name := range names {
		for _, f := range formats {
			if f.name != name {
				continue
			}
			if id := f.find(fields); !id.IsZero() {
				return id
			}
		}
	}
	return ID{}
}

// OtherHeader returns the name of a header that [From] could take a trace from, or "".
func OtherHeader(fields header.Fields) string {
	for _, f := range formats {
		if !f.find(fields).IsZero() {
			return f.name
		}
	}
	return ""
}

// find treats repeated fields as a [Parent] does: they must all name one trace.
func (f format) find(fields header.Fields) (id ID) {
	for value := range fields.Values(f.name) {
		for member := range header.Split(value, ',') {
			next := f.read(member)
			if next.IsZero() && f.name == amazonHeader {
				continue // the comma was part of a field of the application's own
			}
			if next.IsZero() || !id.IsZero() && next != id {
				return ID{}
			}
			id = next
		}
	}
	if f.name == datadogHeader && !id.IsZero() {
		high := datadogHighHalf(fields)
		copy(id[:8], high[8:])
	}
	return id
}

// readB3 reads TRACE-SPAN[-SAMPLING[-PARENT]]. A sampling state alone names no trace.
func readB3(value []byte) ID {
	id, rest, _ := cut(value, '-')
	span, rest, hasState := cut(rest, '-')
	state, parent, hasParent := cut(rest, '-')
	switch {
	case !isSpan(span), hasParent && !isSpan(parent):
		return ID{}
	case hasState && !isOneOf(state, "01d") && (hasParent || !isSpan(state)): // Brave leaves out a deferred state
		return ID{}
	}
	return readB3TraceID(id)
}

// readB3TraceID reads 16 or 32 hex digits, which B3 wants in lower case.
func readB3TraceID(value []byte) ID {
	if len(value) != shortDigits && len(value) != longDigits || bytes.ContainsAny(value, "ABCDEF") {
		return ID{}
	}
	return fromHex(value)
}

// readJaeger reads TRACE:SPAN:PARENT:FLAGS. Each may lack its leading zeros, and
// Jaeger's clients may percent-encode the whole.
func readJaeger(value []byte) ID {
	var buffer [longDigits + 2*shortDigits + len(":::00")]byte
	if len(value) > 3*len(buffer) {
		return ID{}
	}
	id, rest, _ := cut(header.AppendUnescaped(buffer[:0], value), ':')
	span, rest, _ := cut(rest, ':')
	parent, flags, _ := cut(rest, ':')
	if !isHexUpTo(span, shortDigits) || fromHex(span).IsZero() || !isHexUpTo(parent, shortDigits) || !isHexUpTo(flags, 2) {
		return ID{}
	}
	return fromHex(id)
}

// readAmazon reads the field Root=1-TIME-RANDOM, wherever it stands. A load
// balancer puts a field Self of the same form before it.
func readAmazon(value []byte) ID {
	const timeDigits = 8
	for field := range header.Split(value, ';') {
		root, ok := bytes.CutPrefix(field, []byte("Root=1-"))
		if !ok {
			continue
		}
		time, random, _ := cut(root, '-')
		if len(time) != timeDigits || len(random) != longDigits-timeDigits {
			break
		}
		var digits [longDigits]byte
		return fromHex(append(append(digits[:0], time...), random...))
	}
	return ID{}
}

// readGoogle reads TRACE[/SPAN][;o=OPTIONS], in which the span is decimal.
func readGoogle(value []byte) ID {
	ids, _, _ := cut(value, ';')
	id, span, hasSpan := cut(ids, '/')
	if _, ok := fromDecimal(span); len(id) != longDigits || hasSpan && !ok {
		return ID{}
	}
	return fromHex(id)
}

// readDatadog reads the low 64 bits of a trace id, in decimal.
func readDatadog(value []byte) (id ID) {
	if low, ok := fromDecimal(value); ok {
		binary.BigEndian.PutUint64(id[8:], low)
	}
	return id
}

// datadogHighHalf returns the other 64 bits, which travel in a tag. With them the
// id is the one that Datadog's tracers put in traceparent.
func datadogHighHalf(fields header.Fields) ID {
	for tag := range header.Split(fields.First("x-datadog-tags"), ',') {
		if digits, ok := bytes.CutPrefix(tag, []byte("_dd.p.tid=")); ok && len(digits) == shortDigits {
			return fromHex(digits)
		}
	}
	return ID{}
}

// readSentry reads TRACE-SPAN[-SAMPLED].
func readSentry(value []byte) ID {
	id, rest, _ := cut(value, '-')
	span, sampled, _ := cut(rest, '-')
	if len(id) != longDigits || !isSpan(span) || len(sampled) > 0 && !isOneOf(sampled, "01") {
		return ID{}
	}
	return fromHex(id)
}

func cut(text []byte, separator byte) (before, after []byte, found bool) {
	return bytes.Cut(text, []byte{separator})
}

func isOneOf(text []byte, characters string) bool {
	return len(text) == 1 && bytes.ContainsAny(text, characters)
}

func isSpan(text []byte) bool { return len(text) == shortDigits && isHexUpTo(text, shortDigits) }

func isHexUpTo(text []byte, digits int) bool {
	return 0 < len(text) && len(text) <= digits && len(bytes.TrimLeft(text, "0123456789abcdefABCDEF")) == 0
}

// fromHex reads up to 32 hex digits of either case, or returns the zero ID.
func fromHex(digits []byte) (id ID) {
	if !isHexUpTo(digits, longDigits) {
		return ID{}
	}
	const lowerCase = 0x20 // digits have this bit already
	for i, digit := range digits {
		at := longDigits - len(digits) + i
		id[at/2] = id[at/2]<<4 | nibble[digit|lowerCase]&0x0f
	}
	return id
}

// fromDecimal is strconv.ParseUint without the allocation of an error.
func fromDecimal(digits []byte) (n uint64, ok bool) {
	for _, digit := range digits {
		overflow, tens := bits.Mul64(n, 10)
		sum, carry := bits.Add64(tens, uint64(digit-'0'), 0)
		if digit < '0' || digit > '9' || overflow != 0 || carry != 0 {
			return 0, false
		}
		n = sum
	}
	return n, len(digits) > 0
}
