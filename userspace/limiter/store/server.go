package store

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"maps"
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

// A server is one connected client, which is dropped whole when it fails: the
// next one reads the password, the DNS and the topology afresh.
type server struct {
	client   valkey.Client
	config   *config
	password string
}

// connect reaches the server at the configured addresses or, failing those, at
// one of members: the nodes that a Cluster was last known to have.
func connect(config *config, members []string) (*server, error) {
	password, err := config.password()
	if err != nil {
		return nil, err
	}
	s := &server{config: config, password: password}
	options := config.client
	// A Sentinel that wants no password accepts any.
	options.Password, options.Sentinel.Password = password, password
	s.client, err = valkey.NewClient(options)
	if err != nil && len(members) > 0 {
		options.InitAddress = members
		s.client, err = valkey.NewClient(options)
	}
	if err != nil {
		return nil, s.redact(err)
	}
	return s, nil
}

// members returns the addresses of a Cluster's nodes, or nil for another server.
func (s *server) members() []string {
	if s.client.Mode() != valkey.ClientModeCluster {
		return nil
	}
	return slices.Collect(maps.Keys(s.client.Nodes()))
}

// close does not wait, as a frozen server would make it.
func (s *server) close() { go s.client.Close() }

// redact hides the password, which a server quotes if it does not know the
// command that carried it.
func (s *server) redact(err error) error {
	if s.password == "" {
		return err
	}
	return errors.New(strings.ReplaceAll(err.Error(), s.password, "xxxxx"))
}

// An answer is the server's decision on a charge.
type answer struct {
	limiter.Shared
	asked time.Time
	// A refusal can be repeated from memory until holds, and has reset by resets.
	holds, resets time.Time
	localEnd      int64 // on the server's clock; it names the window to refund
}

// A request is one run of charge.lua.
type request struct {
	subjects []subject
	budgets  []limiter.Budget
}

// plan returns the requests that charge c: one, unless its trace and its total
// are in different slots of a Cluster.
func (s *server) plan(c *limiter.Charge) []request {
	const local, global, total, lifetime = limiter.Local, limiter.Global, limiter.Total, limiter.Lifetime
	switch {
	case c.Trace.IsZero():
		budgets := slices.DeleteFunc([]limiter.Budget{global, total}, func(b limiter.Budget) bool { return b == c.Except })
		return []request{{[]subject{functionOf(c)}, budgets}}
	case !c.Totalled || c.Except == total:
		return []request{{[]subject{traceOf(c)}, []limiter.Budget{local, lifetime}}}
	case s.client.Mode() != valkey.ClientModeCluster:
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

// charge decides c within the deadline.
func (s *server) charge(c limiter.Charge) (answer, *failure) {
	ctx, cancel := context.WithTimeout(context.Background(), s.config.Timeout)
	defer cancel()
	plan := s.plan(&c)
	first, failed := s.run(ctx, &c, plan[0])
	if failed != nil || len(plan) == 1 {
		return first, failed
	}
	if first.Spent != 0 {
		// The count may hold another node's charge that is about to be refunded.
		if soon := time.Now().Add(recheck(&c)); soon.Before(first.holds) {
			first.holds = soon
		}
		return first, nil
	}

	second, failed := s.run(ctx, &c, plan[1])
	if failed != nil {
		return second, failed
	}
	if second.Spent == 0 {
		first.Used[limiter.Total], first.Ends[limiter.Total] = second.Used[limiter.Total], second.Ends[limiter.Total]
		return first, nil
	}
	// The refusal stands even if the refund fails, which only admits too few.
	_, _ = s.eval(ctx, refundScript,
		[]string{traceOf(&c).key(s.config.Prefix)},
		[]string{strconv.FormatInt(first.localEnd, 10), millis(holdWhenWaiting(&c))})
	return second, nil
}

// probe makes a real charge, to a key of its own in the slot of tag.
func (s *server) probe(tag string) *failure {
	ctx, cancel := context.WithTimeout(context.Background(), s.config.Timeout)
	defer cancel()
	c := limiter.Charge{Counter: limiter.Counter{TTL: time.Second}, Limits: policy.Budget{Global: policy.Unlimited}}
	_, failed := s.run(ctx, &c, request{[]subject{{"probe", tag, c.Counter}}, []limiter.Budget{limiter.Global}})
	return failed
}

// recheck is for how long a refusal with no sure end is repeated from memory.
func recheck(c *limiter.Charge) time.Duration { return min(c.Counter.TTL/10, time.Second) }

func holdWhenWaiting(c *limiter.Charge) time.Duration {
	return c.Counter.Hold(c.Limits.Lifetime != policy.Unlimited)
}

func (s *server) run(ctx context.Context, c *limiter.Charge, r request) (answer, *failure) {
	keys := make([]string, 0, 4)
	for _, subject := range r.subjects {
		keys = subject.appendKeys(keys, s.config.Prefix)
	}
	// A spent lifetime is kept for longer by the time that this node may go on
	// refusing it without a word to the server.
	args := []string{"", "", "", "", millis(c.Counter.TTL), "0", millis(holdWhenWaiting(c)), millis(c.Counter.TTL + recheck(c))}
	for _, b := range r.budgets {
		args[b-1] = strconv.FormatInt(c.Limit(b), 10)
	}
	if c.Counter.Observe {
		args[5] = "1"
	}

	sent := time.Now()
	reply, err := s.eval(ctx, chargeScript, keys, args)
	if err == nil && (len(reply) != 10 || reply[0] < 0 || reply[0] > int64(limiter.Lifetime)) {
		err = errors.New("the reply is not that of our script")
	}
	if err != nil {
		return answer{}, &failure{err, r.subjects[0].tag}
	}

	// The server read its clock after sent, and rounded it down.
	earliest := func(ms int64) time.Time { return sent.Add(time.Duration(ms-1) * time.Millisecond) }
	a := answer{asked: sent, holds: earliest(reply[1]), localEnd: reply[9]}
	a.Spent, a.RetryAfter = limiter.Budget(reply[0]), time.Duration(reply[1])*time.Millisecond
	a.resets = time.Now().Add(a.RetryAfter)
	if a.Spent == limiter.Lifetime {
		a.holds = sent.Add(recheck(c))
	}
	copy(a.Used[limiter.Local:], reply[2:6])
	for i, left := range reply[6:9] {
		if left > 0 {
			a.Ends[int(limiter.Local)+i] = earliest(left)
		}
	}
	return a, nil
}

// eval runs a script of a charge, which returns numbers.
func (s *server) eval(ctx context.Context, script *valkey.Lua, keys, args []string) ([]int64, error) {
	result, err := s.exec(ctx, script, keys, args)
	if errors.Is(err, context.DeadlineExceeded) {
		return nil, fmt.Errorf("no answer within %v (--store-timeout)", s.config.Timeout)
	} else if err != nil {
		return nil, err
	}
	return result.AsIntSlice()
}

// exec runs a script, and returns by ctx's deadline. The client alone would not
// while its queue is full, or while it reconnects.
func (s *server) exec(ctx context.Context, script *valkey.Lua, keys, args []string) (result valkey.ValkeyResult, err error) {
	done := make(chan valkey.ValkeyResult, 1)
	go func() { done <- script.Exec(ctx, s.client, keys, args) }()
	select {
	case result = <-done:
		if err = result.Error(); err != nil && !errors.Is(err, context.DeadlineExceeded) {
			err = s.redact(err)
		}
		return result, err
	case <-ctx.Done():
		return result, ctx.Err()
	}
}
