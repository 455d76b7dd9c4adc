package decide

import (
	"bytes"
	"container/list"
	"crypto/sha256"
	"encoding/hex"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode"
	"unicode/utf8"

	"egress-guard/policy"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/wire/header"
)

const (
	// MaxValues is how many values of "per" one function counts apart at a time.
	MaxValues = 10_000
	// maxValueLen is the length of the longest value that is shown whole.
	maxValueLen = 128
	// minValueLife is the least time that a value keeps its place. It lets the
	// limiter sweep the counts of old values as fast as new ones can come.
	minValueLife = time.Minute

	// limitValues is the limit that a value hits when it finds no place.
	limitValues = "per_values"
)

// A value is one of the parts into which a rule's "per" splits a function.
type value struct {
	text string // as appendValueText makes it
	name string // key/text

	requests [outcomes]atomic.Uint64
	// These are its use of those budgets.
	global, total, concurrent level

	// These are guarded by values.mu.
	life    time.Duration // the longest that a rule has asked for
	expires time.Time
}

// apply makes a charge and its decision the value's. A nil value leaves them the function's.
func (v *value) apply(d *Decision, charge *limiter.Charge) {
	if v != nil {
		d.Function, charge.Counter.Value = v.name, v.text
	}
}

// values are those that one function has lately sent. A live one is never evicted,
// or a flood of new values could reset a loop's counts.
type values struct {
	mu     sync.Mutex
	byText map[string]*list.Element
	// byLife has a queue for each length of life, so each is in order of expiry.
	byLife map[time.Duration]*list.List
}

// valueOf returns the value under which a request is counted. It is nil if the rule
// has no "per", if the request has no value, or if there is no room for a new one.
// group is what the rule's group has matched in the URL.
func (g *Guard) valueOf(from *binding, rule *policy.Rule, group []byte, fields header.Fields) *value {
	if rule.Per == (policy.Per{}) {
		return nil
	}
	var unescaped, text [2 * maxValueLen]byte
	var raw []byte
	switch per := rule.Per; {
	case strings.EqualFold(per.Header, "host"):
		raw = fields.First(per.Header)
		name := hostname(raw)
		raw = append(append(unescaped[:0], name...), bytes.TrimPrefix(raw[len(name):], []byte("."))...)
	case per.Header != "":
		raw = fields.First(per.Header)
	case per.Baggage != "":
		raw = header.AppendUnescaped(unescaped[:0], fields.Baggage(per.Baggage))
	default:
		raw = group
	}
	if len(raw) == 0 {
		return nil
	}
	f := from.function
	v := f.values.use(f.name, appendValueText(text[:0], raw), max(rule.TTL, minValueLife), time.Now())
	if v == nil {
		g.countLimit(f, from.source.Cgroup, limitValues)
	}
	return v
}

// appendValueText makes users' bytes safe to show anywhere, by percent-encoding all
// that is not printable. A long value is cut, and ends in a hash of the whole.
func appendValueText(dst, raw []byte) []byte {
	const hashBytes, digits = 8, "0123456789ABCDEF"
	start := len(dst)
	for rest := raw; len(rest) > 0; {
		r, size := utf8.DecodeRune(rest)
		before := len(dst)
		if r != utf8.RuneError && unicode.IsPrint(r) {
			dst = append(dst, rest[:size]...)
		} else {
			for _, c := range rest[:size] {
				dst = append(dst, '%', digits[c>>4], digits[c&0x0f])
			}
		}
		if len(dst)-start > maxValueLen {
			sum := sha256.Sum256(raw)
			return hex.AppendEncode(append(dst[:before], '~'), sum[:hashBytes])
		}
		rest = rest[size:]
	}
	return dst
}

// use returns the value with this text, and keeps it for at least life. It returns
// nil if the value is new and there is no room.
func (vs *values) use(function string, text []byte, life time.Duration, now time.Time) *value {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	element := vs.byText[string(text)]
	if element == nil {
		vs.forgetExpired(now)
		if len(vs.byText) >= MaxValues {
			return nil
		}
		name := function + "/" + string(text)
		return vs.enqueue(&value{text: name[len(function)+1:], name: name}, life, now)
	}
	v := element.Value.(*value)
	if life > v.life {
		vs.byLife[v.life].Remove(element)
		return vs.enqueue(v, life, now)
	}
	v.expires = now.Add(v.life)
	vs.byLife[v.life].MoveToBack(element)
	return v
}

func (vs *values) enqueue(v *value, life time.Duration, now time.Time) *value {
	if vs.byText == nil {
		vs.byText, vs.byLife = map[string]*list.Element{}, map[time.Duration]*list.List{}
	}
	if vs.byLife[life] == nil {
		vs.byLife[life] = list.New()
	}
	v.life, v.expires = life, now.Add(life)
	vs.byText[v.text] = vs.byLife[life].PushBack(v)
	return v
}

func (vs *values) forgetExpired(now time.Time) {
	for life, queue := range vs.byLife {
		for queue.Len() > 0 && !now.Before(queue.Front().Value.(*value).expires) {
			delete(vs.byText, queue.Remove(queue.Front()).(*value).text)
		}
		if queue.Len() == 0 {
			delete(vs.byLife, life)
		}
	}
}
