// Package callgraph remembers the calls of the traces that are refused or nearly
// spent, and says what shape they make: "checkout → billing → checkout, 10
// times".
//
// Most traces are short, and nobody will ask about them. Each of their calls is
// only copied into a ring, without allocating. When a trace has used half its
// budget, its calls are picked out of the ring and it is followed from then on.
// Calls that the ring had already lost are reported as a number.
//
// The agent sees who made each call and to what URL. It knows who answered only
// if it saw the call arrive, or finds a function listening there. A [Report]
// says whether that was established or had to be inferred.
//
// Memory is fixed: a ring of ringSize calls, and maxTraces traces of maxSteps
// distinct calls each. No query string is kept.
package callgraph

import (
	"bytes"
	"cmp"
	"container/list"
	"slices"
	"sync"
	"time"

	"egress-guard/userspace/wire/trace"
)

const (
	ringSize  = 4096
	maxTraces = 1024
	maxSteps  = 32
	// followFrom is the number of requests at which a trace is followed, however large its
	// budget is.
	followFrom = 64
)

// MaxURLLen is how much of a URL is kept.
const MaxURLLen = 160

// A Source is where calls come from. It must not change once it has been used.
type Source struct {
	Function, Cgroup string
}

// A Call is one request that carried a trace id.
type Call struct {
	Trace  trace.ID
	Source *Source
	// Name is shown in place of the source's function, unless it is empty.
	Name string
	URL  []byte // normalised; not kept
	// Callee is the function that the call has arrived at, if that is known.
	Callee string
	Prompt Prompt

	// Requests is the trace's count so far, this call included, and Limit the
	// budget that it is held against: negative if there is none.
	Requests, Limit int64
	// Reset is the time left in the trace's window.
	Reset time.Duration

	// Spent names the budget that the call was over, if any.
	Spent      string
	RetryAfter time.Duration
	Observed   bool
	// Notable has the trace followed however few its requests.
	Notable bool
}

// A Prompt is what a function had last received of a trace when it made a call.
type Prompt uint8

// The prompts.
const (
	OtherPath  Prompt = iota // a request for some other path
	SamePath                 // a request whose path ends as the call's does
	Unprompted               // nothing that could be read
)

// Listens reports whether a process of callee listens at authority, a host and a
// port, as caller would reach it. Both are cgroups. It may take milliseconds.
type Listens func(caller, callee, authority string) bool

// A Recorder is safe for concurrent use.
type Recorder struct {
	listens Listens

	mu sync.Mutex
	// The ring's ids are apart from its calls so that searching it is quick.
	ids    [ringSize]trace.ID
	calls  [ringSize]briefCall
	next   int
	traces map[trace.ID]*record
	shares map[share]*list.List // of *record, the least recently used first
}

type briefCall struct {
	source *Source
	facts
	length uint8
	target [MaxURLLen]byte
}

// A share is a group of records: those of one function that were stopped, or those that were
// not. When there is no room, the largest share loses a record. So a flood pushes out only
// records of its own kind.
type share struct {
	function string
	stopped  bool
}

// New returns an empty Recorder. listens may be nil.
func New(listens Listens) *Recorder {
	return &Recorder{listens: listens, traces: map[trace.ID]*record{}, shares: map[share]*list.List{}}
}

// Record notes a call. It allocates only when a trace is first followed, or a
// followed one goes somewhere new.
func (r *Recorder) Record(c *Call) {
	target := targetOf(c.URL)
	r.mu.Lock()
	defer r.mu.Unlock()

	rec := r.traces[c.Trace]
	if rec == nil && !c.worthFollowing() {
		call := &r.calls[r.next]
		r.ids[r.next], call.source, call.facts = c.Trace, c.Source, c.facts()
		call.length = uint8(copy(call.target[:], target))
		r.next = (r.next + 1) % ringSize
		return
	}
	if rec == nil {
		rec = r.follow(c)
	}
	rec.add(c.Source, target, c.facts())
	rec.update(c, target, time.Now())

	if rec.share.stopped || rec.stop == nil {
		rec.queue.MoveToBack(rec.element)
		return
	}
	r.dequeue(rec)
	r.enqueue(rec, share{c.Source.Function, true})
}

// facts are what a step keeps of a call, beside its source and URL.
type facts struct {
	answer
	name   string
	over   bool
	prompt Prompt
}

func (c *Call) facts() facts {
	return facts{answer{callee: c.Callee}, cmp.Or(c.Name, c.Source.Function), c.Spent != "", c.Prompt}
}

func (c *Call) worthFollowing() bool {
	return c.Notable || c.Requests >= followFrom || c.Requests > 1 && c.Limit >= 0 && 2*c.Requests >= c.Limit
}

func targetOf(url []byte) []byte { return WithoutQuery(url[:min(len(url), MaxURLLen)]) }

// WithoutQuery cuts a URL before its query or parameters, which may hold secrets.
func WithoutQuery(url []byte) []byte {
	for _, separator := range [...]byte{'?', ';'} {
		if i := bytes.IndexByte(url, separator); i >= 0 {
			url = url[:i]
		}
	}
	return url
}

func (r *Recorder) follow(c *Call) *record {
	if len(r.traces) == maxTraces {
		r.evict()
	}
	rec := &record{id: c.Trace}
	if c.Requests != 1 {
		for n := range ringSize {
			if i := (r.next + n) % ringSize; r.ids[i] == c.Trace {
				call := &r.calls[i]
				rec.add(call.source, call.target[:call.length], call.facts)
			}
		}
	}
	r.traces[c.Trace] = rec
	r.enqueue(rec, share{function: c.Source.Function})
	return rec
}

func (r *Recorder) evict() {
	var largest *list.List
	for _, queue := range r.shares {
		if largest == nil || queue.Len() > largest.Len() {
			largest = queue
		}
	}
	rec := largest.Front().Value.(*record)
	r.dequeue(rec)
	delete(r.traces, rec.id)
}

func (r *Recorder) enqueue(rec *record, s share) {
	if r.shares[s] == nil {
		r.shares[s] = list.New()
	}
	rec.share, rec.queue = s, r.shares[s]
	rec.element = rec.queue.PushBack(rec)
}

func (r *Recorder) dequeue(rec *record) {
	rec.queue.Remove(rec.element)
	if rec.queue.Len() == 0 {
		delete(r.shares, rec.share)
	}
}

// A Snapshot is the calls of one trace up to some moment.
type Snapshot struct {
	record  *record
	listens Listens
}

// Snapshot copies what is known of a trace, or returns nil if it is not
// followed. It is quick enough for a request to wait for.
func (r *Recorder) Snapshot(id trace.ID) *Snapshot {
	r.mu.Lock()
	defer r.mu.Unlock()
	rec := r.traces[id]
	if rec == nil {
		return nil
	}
	return &Snapshot{rec.clone(), r.listens}
}

// Report describes the trace. It calls [Listens], so it may take milliseconds.
func (s *Snapshot) Report() Report { return s.record.report(s.listens) }

// Report describes a trace as it stands, if it is followed.
func (r *Recorder) Report(id trace.ID) (Report, bool) {
	snapshot := r.Snapshot(id)
	if snapshot == nil {
		return Report{}, false
	}
	return snapshot.Report(), true
}

// Hottest describes at most n traces: of those that made a call after since,
// the ones with the most requests.
func (r *Recorder) Hottest(n int, since time.Time) []Report {
	r.mu.Lock()
	var hot []*record
	for _, rec := range r.traces {
		if rec.last.After(since) {
			hot = append(hot, rec)
		}
	}
	slices.SortFunc(hot, func(a, b *record) int {
		return cmp.Or(cmp.Compare(b.requests, a.requests), b.last.Compare(a.last))
	})
	hot = hot[:min(n, len(hot))]
	for i, rec := range hot {
		hot[i] = rec.clone()
	}
	r.mu.Unlock()

	reports := make([]Report, len(hot))
	for i, rec := range hot {
		reports[i] = rec.report(r.listens)
	}
	return reports
}
