package http1

import (
	"bytes"
	"errors"

	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/trace"
)

// Request is a parsed request head. Its slices point into the parsed buffer.
type Request struct {
	Len    int // of the head, with the empty lines before it
	Method []byte
	Target []byte
	Host   []byte   // empty if there is no Host field
	Trace  trace.ID // from traceparent
	Fields header.Fields
	Body   Body

	// Fault is the error that Parse would return, and is set only by ParseLenient.
	// Body is then endless unless RFC 9112 still says where it ends.
	Fault     error
	OtherHost []byte // the last Host field that differs from the first, or nil

	Simple  bool // HTTP/0.9: a request line alone, answered with no head
	HTTP10  bool // older than HTTP/1.1
	Close   bool // the client will not use the connection again
	Expect  bool // the client may withhold the body until it is answered
	Upgrade bool // the client offers another protocol
	H2C     bool // HTTP/2 is among those offered
}

// Long reports whether the head goes on past [MaxHead]. Then r describes only
// its start, and Len and Body mean nothing: a [LongHead] finds its end.
func (r *Request) Long() bool { return r.Fault == ErrHeadTooLarge } //nolint:errorlint // never wrapped

// RequestParser parses the request heads of one connection. The zero value is
// ready to use.
type RequestParser struct {
	stage   stage
	scanned int32 // no byte before this needs another look
	line    int32 // where the current line begins
	fields  int32 // where the line after the request line begins, or 0

	method, target, host span
	otherHost            span
	value                span // of the last field, which the next line may still continue
	field                field

	parent  trace.Parent
	framing framing
	fault   SyntaxError // the first

	hasHost, unframed, http10, close, keepAlive, expect, upgrade, h2c bool
}

type stage uint8

const (
	beforeMethod stage = iota
	inMethod
	inRequestLine
	inFields
)

// span is a part of the buffer, which may move between calls.
type span struct{ from, to int32 }

func (s span) of(buf []byte) []byte { return buf[s.from:s.to] }

// Parse parses the head at the start of buf into req, and readies p for the
// next head. After [ErrIncomplete], call it again with the same bytes and more;
// it goes on where it stopped. After any other error the stream is lost.
func (p *RequestParser) Parse(buf []byte, req *Request) error {
	err := p.parseBounded(buf, req)
	if p.fault != "" {
		return p.fault
	}
	if err == nil {
		*p = RequestParser{}
	}
	return err
}

// ParseLenient is like Parse for a caller that may forward a faulty request. It
// reads on past a [SyntaxError], and puts that or [ErrHeadTooLarge] in
// req.Fault. It returns ErrHeadTooLarge only if all it has seen is white space.
func (p *RequestParser) ParseLenient(buf []byte, req *Request) error {
	err := p.parseBounded(buf, req)
	if err == ErrHeadTooLarge && !p.Blank() { //nolint:errorlint // never wrapped
		p.finishLong(buf[:MaxHead], req)
		err = nil
	}
	if err == nil {
		*p = RequestParser{}
	}
	return err
}

func (p *RequestParser) parseBounded(buf []byte, req *Request) error {
	buf = buf[:min(len(buf), MaxHead)]
	err := p.parse(buf, req)
	if err == ErrIncomplete && len(buf) == MaxHead { //nolint:errorlint // never wrapped
		return p.overflow(buf)
	}
	return err
}

// finishLong describes the start of a head that goes on past buf.
func (p *RequestParser) finishLong(buf []byte, req *Request) {
	switch p.stage {
	case inMethod:
		p.method.to = MaxHead
	case inRequestLine:
		p.target = trimSpan(buf, span{p.method.to, MaxHead})
	default:
	}
	p.finish(buf, req)
	req.Fault = ErrHeadTooLarge
}

// Blank reports whether Parse has seen nothing but white space.
func (p *RequestParser) Blank() bool { return p.stage == beforeMethod }

// Certain reports whether buf, which Parse found incomplete, is beyond doubt
// the start of a request. Until then it may be a whole message of another
// protocol, whose sender is waiting for an answer.
func (p *RequestParser) Certain(buf []byte) bool {
	if p.stage != inRequestLine {
		return p.stage == inFields
	}
	switch string(p.method.of(buf)) {
	case "GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS", "PATCH":
		return looksLikeTarget(buf[p.method.to+1:])
	}
	return false
}

// overflow tells a huge head from a long run of text in another protocol.
func (p *RequestParser) overflow(buf []byte) error {
	// If empty lines took up the room, too little of the line has been seen to judge it.
	judged := p.stage != beforeMethod && p.method.from < MaxHead/2
	if judged && (p.stage == inMethod || p.stage == inRequestLine && !looksLikeTarget(trim(buf[p.method.to:]))) {
		return ErrNotHTTP
	}
	return ErrHeadTooLarge
}

func looksLikeTarget(b []byte) bool {
	return len(b) > 0 && b[0] == '/' || bytes.Contains(b[:min(len(b), len("https://"))], []byte("://"))
}

func (p *RequestParser) parse(buf []byte, req *Request) error {
	if p.stage < inRequestLine {
		if err := p.scanMethod(buf); err != nil {
			return err
		}
	}
	for {
		i := bytes.IndexByte(buf[p.scanned:], '\n')
		if i < 0 {
			p.scanned = int32(len(buf))
			return ErrIncomplete
		}
		line := span{p.line, p.scanned + int32(i)}
		p.scanned = line.to + 1
		p.line = p.scanned
		if line.to > line.from && buf[line.to-1] == '\r' {
			line.to--
		}

		switch {
		case p.stage == inRequestLine:
			simple, err := p.requestLine(buf, line)
			if err != nil {
				return err
			}
			if simple {
				p.finish(buf, req)
				req.Simple = true
				return nil
			}
		case line.from == line.to:
			p.finish(buf, req)
			return nil
		default:
			p.fieldLine(buf, line)
		}
	}
}

// scanMethod goes byte by byte, so that most other protocols show at once.
func (p *RequestParser) scanMethod(buf []byte) error {
	for ; int(p.scanned) < len(buf); p.scanned++ {
		switch c := buf[p.scanned]; {
		case isToken[c]:
			if p.stage == beforeMethod {
				p.stage, p.method.from = inMethod, p.scanned
			}
		case !isSpace(c):
			return ErrNotHTTP
		case p.stage == inMethod:
			p.stage, p.method.to, p.line = inRequestLine, p.scanned, p.scanned
			return nil
		}
	}
	return ErrIncomplete
}

// requestLine reads what follows the method: the last word is the version, and
// all before it the target, spaces included.
func (p *RequestParser) requestLine(buf []byte, line span) (simple bool, err error) {
	line = trimSpan(buf, line)
	version := span{line.to, line.to}
	for version.from > line.from && !isSpace(buf[version.from-1]) {
		version.from--
	}
	p.target = trimSpan(buf, span{line.from, version.from})
	word := version.of(buf)

	// Some servers take a version with no target before it.
	bareVersion := hasHTTPPrefix(word) && len(word) == len("HTTP/1.1")
	switch {
	case p.target.from == p.target.to && !bareVersion:
		if string(p.method.of(buf)) != "GET" || !looksLikeTarget(word) {
			return false, ErrNotHTTP
		}
		p.target, p.http10 = version, true
		return true, nil
	case !hasHTTPPrefix(word):
		return false, ErrNotHTTP
	case string(buf[:line.to]) == "PRI * HTTP/2.0":
		return false, ErrHTTP2
	case bytes.IndexByte(buf[p.method.to:p.scanned-2], '\r') >= 0:
		p.note(errBareCR)
	}
	number := word[len("HTTP/"):]
	p.fields = p.scanned
	p.stage, p.http10 = inFields, len(number) != len("1.1") || string(number) < "1.1"
	return false, nil
}

func hasHTTPPrefix(b []byte) bool {
	return len(b) >= len("http/") && equalFold(b[:len("http/")], "http/")
}

func (p *RequestParser) fieldLine(buf []byte, line span) {
	text := line.of(buf)
	if bytes.IndexByte(text, '\r') >= 0 {
		p.note(errBareCR)
	}
	if text[0] == ' ' || text[0] == '\t' {
		switch p.field {
		case noField, hostField, lengthField, codingField:
			p.note(errFold)
		default:
		}
		p.value.to = line.to
		return
	}
	p.endField(buf)
	colon := 0
	for colon < len(text) && text[colon] != ':' && ' ' < text[colon] && text[colon] <= '~' {
		colon++
	}
	if colon == 0 || colon == len(text) || text[colon] != ':' {
		p.note(errFieldName)
		// Servers differ on whether "Content-Length : 5" is a length.
		named := fieldNamed(text[:colon])
		p.field, p.unframed = otherField, p.unframed || named == lengthField || named == codingField
		return
	}
	p.field, p.value = fieldNamed(text[:colon]), span{line.from + int32(colon) + 1, line.to}
}

// endField acts on the last field, now that no line can continue it.
func (p *RequestParser) endField(buf []byte) {
	if p.field <= otherField {
		return
	}
	at := trimSpan(buf, p.value)
	switch value := at.of(buf); p.field {
	case hostField:
		if !p.hasHost {
			p.host, p.hasHost = at, true
		} else if !bytes.Equal(value, p.host.of(buf)) {
			p.note(errTwoHosts)
			p.otherHost = at
		}
	case lengthField:
		if err := p.framing.addLength(value); err != nil {
			fault, _ := errors.AsType[SyntaxError](err)
			p.note(fault)
			p.framing.badLength = p.framing.badLength || p.framing.addRepeatedLength(value) != nil
		}
	case codingField:
		p.framing.addCodings(value)
	case connectionField:
		p.close = p.close || listHas(value, "close")
		p.keepAlive = p.keepAlive || listHas(value, "keep-alive")
	case expectField:
		p.expect = true
	case upgradeField:
		p.upgrade, p.h2c = true, p.h2c || listHas(value, "h2c")
	case traceField:
		p.parent.Add(value)
	default:
	}
}

// note records a fault, unless there was an earlier one.
func (p *RequestParser) note(fault SyntaxError) {
	if p.fault == "" {
		p.fault = fault
	}
}

func (p *RequestParser) finish(buf []byte, req *Request) {
	p.endField(buf)
	if f := p.framing; f.hasCoding {
		if f.hasLength {
			p.note(errTwoFramings)
		}
		if !f.chunked || f.recoded || p.http10 {
			p.note(errCoding)
		}
	}
	body := p.framing.requestBody()
	if p.unframed || p.http10 && p.framing.hasCoding {
		body = EndlessBody()
	}
	*req = Request{
		Len:     int(p.scanned),
		Method:  p.method.of(buf),
		Target:  p.target.of(buf),
		Host:    p.host.of(buf),
		Trace:   p.parent.ID(),
		Body:    body,
		HTTP10:  p.http10,
		Close:   p.close || p.http10 && !p.keepAlive,
		Expect:  p.expect,
		Upgrade: p.upgrade,
		H2C:     p.h2c,
	}
	if p.stage == inFields {
		req.Fields = header.Lines(buf[p.fields:p.line])
	}
	if p.fault != "" {
		req.Fault = p.fault
	}
	if p.otherHost != (span{}) {
		req.OtherHost = p.otherHost.of(buf)
	}
}

func trimSpan(buf []byte, s span) span {
	for s.from < s.to && isSpace(buf[s.from]) {
		s.from++
	}
	for s.from < s.to && isSpace(buf[s.to-1]) {
		s.to--
	}
	return s
}
