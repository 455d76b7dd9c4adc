package policy

import "bytes"

// AppendURL appends the URL that rules are matched against: scheme, host, port,
// path and query, normalised as RFC 3986 section 6 does. It allocates only to
// grow dst.
//
// authority is the Host header or :authority, and target is the request-target
// in any of its forms (RFC 9112 section 3.2). A target that holds its own
// scheme or authority overrides the arguments, as it does at a server. "*", the
// target of a CONNECT and an empty target all have the path "/". User
// information and a fragment are left out.
func AppendURL(dst []byte, scheme string, authority, target []byte) []byte {
	start := len(dst)
	dst = append(dst, scheme...)
	if len(target) > 0 && target[0] != '/' {
		switch own, rest, _ := bytes.Cut(target, []byte(":")); {
		case isScheme(own) && bytes.HasPrefix(rest, []byte("/")):
			dst, target = append(dst[:start], own...), rest
			if rest, ok := bytes.CutPrefix(rest, []byte("//")); ok {
				end := indexOrEnd(rest, "/?#")
				target = rest[end:]
				if end > 0 {
					authority = rest[:end]
				}
			}
		case isAuthorityForm(target):
			authority, target = target, nil
		case string(target) == "*":
			target = nil
		}
	}
	lower(dst[start:])
	defaultPort := ""
	switch string(dst[start:]) {
	case "http", "ws":
		defaultPort = "80"
	case "https", "wss":
		defaultPort = "443"
	}
	dst = appendAuthority(append(dst, "://"...), authority, defaultPort)

	target, _, _ = bytes.Cut(target, []byte("#"))
	path, query, hasQuery := bytes.Cut(target, []byte("?"))
	dst = appendPath(dst, path)
	if hasQuery {
		dst = appendDecoded(append(dst, '?'), query)
	}
	return dst
}

func appendAuthority(dst, authority []byte, defaultPort string) []byte {
	host, port := splitPort(authority[bytes.LastIndexByte(authority, '@')+1:])
	start := len(dst)
	dst = appendDecoded(dst, host)
	lower(dst[start:])
	if len(dst) > start && dst[len(dst)-1] == '.' {
		dst = dst[:len(dst)-1]
	}
	for len(port) > 1 && port[0] == '0' {
		port = port[1:]
	}
	if len(port) > 0 && string(port) != defaultPort {
		dst = append(append(dst, ':'), port...)
	}
	return dst
}

// appendPath appends an absolute path without its dot segments (RFC 3986
// section 5.2.4). Decoding comes first, so that %2e is a dot too.
func appendPath(dst, path []byte) []byte {
	root := len(dst)
	path = bytes.TrimPrefix(path, []byte("/"))
	if bytes.IndexByte(path, '.') < 0 && bytes.IndexByte(path, '%') < 0 {
		return append(append(dst, '/'), path...)
	}
	for more := true; more; {
		var segment []byte
		segment, path, more = bytes.Cut(path, []byte("/"))
		start := len(dst)
		dst = appendDecoded(append(dst, '/'), segment)
		switch string(dst[start:]) {
		case "/.":
			dst = dst[:start]
		case "/..":
			dst = dst[:root+max(0, bytes.LastIndexByte(dst[root:start], '/'))]
		default:
			continue
		}
		if !more {
			dst = append(dst, '/')
		}
	}
	return dst
}

// appendDecoded decodes the escapes of unreserved characters, and writes the
// others in upper case.
func appendDecoded(dst, text []byte) []byte {
	const digits = "0123456789ABCDEF"
	for {
		i := bytes.IndexByte(text, '%')
		if i < 0 || i+2 >= len(text) {
			return append(dst, text...)
		}
		dst, text = append(dst, text[:i]...), text[i:]
		high, low := unhex(text[1]), unhex(text[2])
		if high < 0 || low < 0 {
			dst, text = append(dst, '%'), text[1:]
			continue
		}
		if c := byte(high<<4 | low); isLetter(c) || isDigit(c) || c == '-' || c == '.' || c == '_' || c == '~' {
			dst = append(dst, c)
		} else {
			dst = append(dst, '%', digits[high], digits[low])
		}
		text = text[3:]
	}
}

// splitPort cuts a final colon, and the digits after it, from an authority.
func splitPort(authority []byte) (host, port []byte) {
	i := len(authority)
	for i > 0 && isDigit(authority[i-1]) {
		i--
	}
	if i == 0 || authority[i-1] != ':' {
		return authority, nil
	}
	return authority[:i-1], authority[i:]
}

func isAuthorityForm(target []byte) bool {
	_, port := splitPort(target)
	return len(port) > 0 && !bytes.ContainsAny(target, "/?#")
}

func isScheme(text []byte) bool {
	for _, c := range text {
		if !isLetter(c) && !isDigit(c) && c != '+' && c != '-' && c != '.' {
			return false
		}
	}
	return len(text) > 0 && isLetter(text[0])
}

func indexOrEnd(text []byte, chars string) int {
	if i := bytes.IndexAny(text, chars); i >= 0 {
		return i
	}
	return len(text)
}

func lower(text []byte) {
	for i, c := range text {
		if 'A' <= c && c <= 'Z' {
			text[i] = c | 0x20
		}
	}
}

func isLetter(c byte) bool { return 'a' <= c|0x20 && c|0x20 <= 'z' }
func isDigit(c byte) bool  { return '0' <= c && c <= '9' }

func unhex(c byte) int {
	switch {
	case isDigit(c):
		return int(c - '0')
	case 'a' <= c|0x20 && c|0x20 <= 'f':
		return int(c|0x20-'a') + 10
	}
	return -1
}
