package store

import (
	_ "embed"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/valkey-io/valkey-go"

	"egress-guard/policy"
	"egress-guard/userspace/limiter"
)

var (
	//go:embed charge.lua
	chargeSource string
	chargeScript = valkey.NewLuaScript(chargeSource)

	//go:embed refund.lua
	refundSource string
	refundScript = valkey.NewLuaScript(refundSource)
)

// An answer is the server's decision on a charge.
type answer struct {
	limiter.Shared
	asked time.Time
	// If the answer is a refusal, this node may repeat it without asking the server until
	// repeatUntil. The spent budget has surely been reset by resetBy.
	repeatUntil, resetBy time.Time
	localEnd             int64 // on the server's clock; it names the window to refund
}

// A request is one run of charge.lua.
type request struct {
	subjects []subject
	budgets  []limiter.Budget
}

// plan returns the requests that charge c: one, unless the server keeps its trace
// and its total apart. The total is counted even if c has no limit for it, because
// another policy of the function may have one, on any node.
func (s *server) plan(c *limiter.Charge) []request {
	const local, global, total, lifetime = limiter.Local, limiter.Global, limiter.Total, limiter.Lifetime
	switch {
	case c.Trace.IsZero():
		budgets := slices.DeleteFunc([]limiter.Budget{global, total}, func(b limiter.Budget) bool { return b == c.Except })
		return []request{{[]subject{functionOf(c)}, budgets}}
	case c.Except == total:
		return []request{{[]subject{traceOf(c)}, []limiter.Budget{local, lifetime}}}
	case !s.sharded.Load():
		return []request{{[]subject{traceOf(c), functionOf(c)}, []limiter.Budget{local, lifetime, total}}}
	default:
		return []request{
			{[]subject{traceOf(c)}, []limiter.Budget{local, lifetime}},
			{[]subject{functionOf(c)}, []limiter.Budget{total}},
		}
	}
}

// A failure is a request that got no decision.
type failure struct {
	err error
	tag string // of the request's keys: on a Cluster, other slots may be well
}

// charge decides c within the deadline, as far as the shards that are not away can.
// The answer is nil if none did. It can come with a failure, and then lacks the total.
func (s *server) charge(c *limiter.Charge, table *limiter.Table) (*answer, *failure) {
	plan := s.plan(c)
	steps := len(plan)
	plan = slices.DeleteFunc(plan, func(r request) bool { return s.shardOf(r.subjects[0].tag).away.Load() })
	// A call that the table will refuse for one budget must not spend the other.
	if len(plan) == 0 || len(plan) < steps && !table.Admits(*c) {
		return nil, nil
	}

	wait := newDeadline(s.config.Timeout)
	defer wait.stop()
	first, failed := s.run(wait, c, plan[0])
	if failed != nil && len(plan[0].subjects) > 1 && isCrossSlot(failed.err) {
		s.sharded.Store(true)
		plan = s.plan(c)
		first, failed = s.run(wait, c, plan[0])
	}
	if failed != nil || len(plan) == 1 {
		return first, failed
	}
	if first.Spent != 0 {
		// The count may hold another node's charge that is about to be refunded.
		if soon := time.Now().Add(recheck(c)); soon.Before(first.repeatUntil) {
			first.repeatUntil = soon
		}
		return first, nil
	}

	second, failed := s.run(wait, c, plan[1])
	if failed != nil {
		return first, failed
	}
	if second.Spent == 0 {
		first.Used[limiter.Total], first.Ends[limiter.Total] = second.Used[limiter.Total], second.Ends[limiter.Total]
		return first, nil
	}
	// The refusal stands even if the refund fails, which only admits too few.
	_, _ = s.exec(wait, refundScript,
		[]string{traceOf(c).key(s.config.Prefix)},
		[]string{strconv.FormatInt(first.localEnd, 10), millis(holdWhenWaiting(c))})
	return second, nil
}

// isCrossSlot reports whether a server has refused a script, without running it,
// because its keys are in different slots.
func isCrossSlot(err error) bool {
	return strings.Contains(err.Error(), "CROSSSLOT") || strings.Contains(err.Error(), "same slot")
}

// probe makes a real charge, to a key of its own in the slot of tag.
func (s *server) probe(tag string) *failure {
	wait := newDeadline(s.config.Timeout)
	defer wait.stop()
	c := limiter.Charge{Counter: limiter.Counter{TTL: time.Second}, Limits: policy.Budget{Global: policy.Unlimited}}
	_, failed := s.run(wait, &c, request{[]subject{{"probe", tag, c.Counter}}, []limiter.Budget{limiter.Global}})
	return failed
}

// recheck returns how long a refusal is repeated without asking the server, if it is not
// known when that refusal ends.
func recheck(c *limiter.Charge) time.Duration { return min(c.Counter.TTL/10, time.Second) }

func holdWhenWaiting(c *limiter.Charge) time.Duration {
	return c.Counter.Hold(c.Limits.Lifetime != policy.Unlimited)
}

func (s *server) run(wait *deadline, c *limiter.Charge, r request) (*answer, *failure) {
	keys := make([]string, 0, 4)
	for _, subject := range r.subjects {
		keys = subject.appendKeys(keys, s.config.Prefix)
	}
	// The last argument is how long the server keeps a trace whose lifetime is spent. It
	// adds recheck to the TTL, because for that long this node refuses the trace without
	// telling the server.
	args := []string{"", "", "", "", millis(c.Counter.TTL), "0", millis(holdWhenWaiting(c)), millis(c.Counter.TTL + recheck(c))}
	for _, b := range r.budgets {
		args[b-1] = strconv.FormatInt(c.Limit(b), 10)
	}
	if c.Counter.Observe {
		args[5] = "1"
	}

	sent := time.Now()
	var reply []int64
	result, err := s.exec(wait, chargeScript, keys, args)
	if err == nil {
		reply, err = result.AsIntSlice()
	} else if errors.Is(err, errNoAnswer) {
		err = fmt.Errorf("%w within %v (--store-timeout)", err, s.config.Timeout)
	}
	if err == nil && (len(reply) != 10 || reply[0] < 0 || reply[0] > int64(limiter.Lifetime)) {
		err = errors.New("the reply is not that of our script")
	}
	if err != nil {
		return nil, &failure{err, r.subjects[0].tag}
	}

	// The server read its clock after sent, and rounded it down.
	earliest := func(ms int64) time.Time { return sent.Add(time.Duration(ms-1) * time.Millisecond) }
	a := &answer{asked: sent, repeatUntil: earliest(reply[1]), localEnd: reply[9]}
	a.Spent, a.RetryAfter = limiter.Budget(reply[0]), time.Duration(reply[1])*time.Millisecond
	a.resetBy = time.Now().Add(a.RetryAfter)
	if a.Spent == limiter.Lifetime {
		a.repeatUntil = sent.Add(recheck(c))
	}
	copy(a.Used[limiter.Local:], reply[2:6])
	for i, left := range reply[6:9] {
		if left > 0 {
			a.Ends[int(limiter.Local)+i] = earliest(left)
		}
	}
	return a, nil
}
