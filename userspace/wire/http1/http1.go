// Package http1 finds where HTTP/1 messages begin and end in a byte stream,
// and reads from each request the little that charging it takes. It does no
// I/O, allocates nothing, and takes linear time however the stream is split.
// Only [AppendClosing] changes a byte.
//
// For requests, call [RequestParser.Parse] until it yields a head, then
// [Body.Scan] until the body is done, and begin again. For responses, call
// [Response.Scan].
//
// The two directions are strict in opposite ways. Whatever an ordinary server
// could take for a request line is one, so that no request passes as "not
// HTTP", but a request whose end two servers could see differently is an
// error. A caller that forwards it anyway uses [RequestParser.ParseLenient].
// Responses are read leniently, since only their ends matter.
package http1

import (
	"bytes"
	"errors"
	"math"
)

// MaxHead is the size of the largest request head, with its final empty line.
const MaxHead = 64 << 10

// Errors of the parsers. Any error but these four is a [SyntaxError].
var (
	ErrIncomplete   = errors.New("the head is not complete")
	ErrNotHTTP      = errors.New("the bytes are not HTTP/1")
	ErrHTTP2        = errors.New("the bytes begin the HTTP/2 preface")
	ErrHeadTooLarge = errors.New("the request head is larger than 64 KiB")
)

// SyntaxError says why a message cannot be framed. It never quotes the message.
type SyntaxError string

func (e SyntaxError) Error() string { return string(e) }

const (
	errBareCR       SyntaxError = "a line of the head holds a carriage return"
	errFieldName    SyntaxError = "a header line has no valid name before its colon"
	errFold         SyntaxError = "Host, Content-Length or Transfer-Encoding is folded, or the first header line is indented"
	errLength       SyntaxError = "Content-Length is not a number"
	errTwoLengths   SyntaxError = "Content-Length is given twice, with different values"
	errTwoHosts     SyntaxError = "Host is given twice, with different values"
	errTwoFramings  SyntaxError = "both Content-Length and Transfer-Encoding are given"
	errCoding       SyntaxError = "Transfer-Encoding must end in chunked, name it once, and needs HTTP/1.1"
	errChunkSize    SyntaxError = "a chunk size is not a hexadecimal number"
	errChunkLineEnd SyntaxError = "a chunk or one of its lines does not end in CRLF"
	errTrailer      SyntaxError = "a trailer line is indented or does not end in CRLF"
	errLongFraming  SyntaxError = "Content-Length or Transfer-Encoding is too long"
)

// field is a header field that the parsers act on.
type field uint8

const (
	noField field = iota
	otherField
	hostField
	lengthField
	codingField
	connectionField
	expectField
	upgradeField
	traceField
)

// fieldsByLength works because the names all differ in length.
var fieldsByLength = [...]struct {
	name  string
	field field
}{
	len("host"):              {"host", hostField},
	len("expect"):            {"expect", expectField},
	len("upgrade"):           {"upgrade", upgradeField},
	len("connection"):        {"connection", connectionField},
	len("traceparent"):       {"traceparent", traceField},
	len("content-length"):    {"content-length", lengthField},
	len("transfer-encoding"): {"transfer-encoding", codingField},
}

func fieldNamed(name []byte) field {
	if n := len(name); 0 < n && n < len(fieldsByLength) && equalFold(name, fieldsByLength[n].name) {
		return fieldsByLength[n].field
	}
	return otherField
}

// framing gathers the fields that say where a body ends.
type framing struct {
	length    int64
	hasLength bool
	badLength bool // a request gives a length that cannot be used
	hasCoding bool
	chunked   bool // the last coding is chunked
	recoded   bool // a coding follows chunked
}

func (f *framing) addLength(value []byte) error {
	if len(value) == 0 {
		return errLength
	}
	var n int64
	for _, c := range value {
		if !isDigit(c) || n > (math.MaxInt64-9)/10 {
			return errLength
		}
		n = n*10 + int64(c-'0')
	}
	if f.hasLength && n != f.length {
		return errTwoLengths
	}
	f.length, f.hasLength = n, true
	return nil
}

func (f *framing) addCodings(value []byte) {
	f.hasCoding = true
	for more := true; more; {
		var coding []byte
		coding, value, more = bytes.Cut(value, []byte{','})
		f.recoded = f.recoded || f.chunked
		f.chunked = equalFold(trim(coding), "chunked")
	}
}

// addRepeatedLength takes a list such as "5, 5", which RFC 9112 lets stand for one length.
func (f *framing) addRepeatedLength(list []byte) error {
	for value := range bytes.SplitSeq(list, []byte{','}) {
		if err := f.addLength(trim(value)); err != nil {
			return err
		}
	}
	return nil
}

// requestBody applies RFC 9112, section 6.3. The body is endless where that gives it no end.
func (f *framing) requestBody() Body {
	switch {
	case f.chunked:
		return Body{state: chunkStart}
	case f.hasCoding, f.badLength:
		return EndlessBody()
	}
	return sizedBody(f.length)
}

// listHas reports whether a comma-separated list holds the lower-case word.
func listHas(list []byte, word string) bool {
	for len(list) > 0 {
		var member []byte
		member, list, _ = bytes.Cut(list, []byte{','})
		if equalFold(trim(member), word) {
			return true
		}
	}
	return false
}

// equalFold compares b with a lower-case word, in ASCII only.
func equalFold(b []byte, word string) bool {
	if len(b) != len(word) {
		return false
	}
	for i, c := range b {
		if 'A' <= c && c <= 'Z' {
			c += 'a' - 'A'
		}
		if c != word[i] {
			return false
		}
	}
	return true
}

func trim(b []byte) []byte {
	for len(b) > 0 && isSpace(b[0]) {
		b = b[1:]
	}
	for len(b) > 0 && isSpace(b[len(b)-1]) {
		b = b[:len(b)-1]
	}
	return b
}

// isSpace is true of all that RFC 9112 lets a server split a request line at, and of LF.
func isSpace(c byte) bool { return c == ' ' || '\t' <= c && c <= '\r' }

func isEmptyLine(line []byte) bool { return string(line) == "\r\n" || string(line) == "\n" }

func isDigit(c byte) bool { return '0' <= c && c <= '9' }

var isToken = func() (table [256]bool) {
	for _, c := range []byte("!#$%&'*+-.^_`|~0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ") {
		table[c] = true
	}
	return table
}()
