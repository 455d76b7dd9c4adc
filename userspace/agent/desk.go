package agent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/renameio/v2"

	"egress-guard/policy"
	"egress-guard/userspace/agent/orders"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/logs"
	"egress-guard/userspace/wire/trace"
)

// ordersInterval is the time between two looks at the store's orders, and at
// the ends of blocks.
const ordersInterval = 500 * time.Millisecond

// desk has the operators' orders. Its lock is held for the whole of a command,
// and for each use of the book. No request, scrape or status takes it.
type desk struct {
	sync.Mutex
	book   orders.Book
	saved  []byte // the book as it was last saved in the state directory
	shared []byte // the book as the store was last known to have it
	// reading is nil once the last agent's file has been read. Until then it must not be changed.
	reading chan fileRead
	// enforced has, by function, when each block that this agent has acted on was given.
	enforced map[string]time.Time

	inForce atomic.Pointer[[]orders.Order]
}

// blocks returns those that hold now, by function.
func (d *desk) blocks() []orders.Order {
	now := time.Now()
	return slices.DeleteFunc(slices.Clone(*d.inForce.Load()), func(o orders.Order) bool { return !o.Holds(now) })
}

// fileRead is the outcome of reading a file.
type fileRead struct {
	data []byte
	err  error
}

// loadOrders has the guard refuse what the last agent had blocked. That one must take
// no more commands. The kernel already holds requests for this one, so if the disk is
// slow the blocks come into force later.
func (a *agent) loadOrders() {
	reading := make(chan fileRead, 1)
	a.desk.book, a.desk.reading = orders.Book{}, reading
	a.attempt(1, "the last agent's blocks", func() {
		data, err := os.ReadFile(filepath.Join(a.StateDir, ordersFile))
		reading <- fileRead{data, err}
	})
	a.takeInSavedOrders()
	a.setBlocks()
}

// takeInSavedOrders adds the last agent's orders to the book, if they have just been read.
func (a *agent) takeInSavedOrders() {
	select {
	case file := <-a.desk.reading:
		a.desk.reading, a.desk.saved = nil, file.data
		if file.err == nil {
			_, file.err = a.desk.book.Merge(file.data, time.Now())
		}
		if file.err != nil && !errors.Is(file.err, fs.ErrNotExist) {
			a.Logger.Error("cannot read the last agent's blocks", "file", ordersFile, "error", file.err)
		}
	default:
	}
}

// resumeBlocks cuts what the blocked functions have opened while no agent ran. It must
// come before the agent is ready, or it would cut calls that are owed a 429.
func (a *agent) resumeBlocks() {
	a.desk.Lock()
	defer a.desk.Unlock()
	if _, err := a.enforceBlocks(); err != nil {
		a.Logger.Warn("cannot carry out all blocks and resets", "error", err)
	}
}

// saveOrders keeps the book for the next agent.
func (a *agent) saveOrders() error {
	if a.desk.reading != nil {
		return errors.New("the next agent will not know of this: the state directory does not answer")
	}
	encoded := a.desk.book.Encode()
	if bytes.Equal(encoded, a.desk.saved) {
		return nil
	}
	if err := renameio.WriteFile(filepath.Join(a.StateDir, ordersFile), encoded, 0o600, renameio.WithTempDir(a.StateDir)); err != nil {
		return fmt.Errorf("the next agent will not know of this: %w", err)
	}
	a.desk.saved = encoded
	return nil
}

// dropEndedOrders leaves the book in the state directory only while a block holds, or
// while the store has yet to hear of an order. Otherwise a block that was ended during
// an outage would come back from the store.
func (a *agent) dropEndedOrders() error {
	a.desk.Lock()
	defer a.desk.Unlock()
	if a.desk.reading != nil || len(a.desk.blocks()) > 0 || a.store != nil && len(a.desk.saved) > 0 && !bytes.Equal(a.desk.saved, a.desk.shared) {
		return nil
	}
	return os.RemoveAll(filepath.Join(a.StateDir, ordersFile))
}

// followOrders ends blocks on time, and keeps in step with the store, until ctx ends.
func (a *agent) followOrders(ctx context.Context) {
	complaints := logs.NewThrottle(1.0/60, 1)
	for {
		if err := a.keepOrders(); err != nil && complaints.Allow("") {
			a.Logger.Warn("cannot carry out all blocks and resets", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(ordersInterval):
		}
	}
}

func (a *agent) keepOrders() error {
	var shared []byte
	var unshared, unsaved error
	sharing := a.store != nil
	if sharing { // before the lock, so that a frozen store does not hold up a command
		shared, unshared = a.store.ReadOrders()
	}
	a.desk.Lock()
	defer a.desk.Unlock()
	a.takeInSavedOrders()
	if sharing && unshared == nil {
		unshared = a.shareOrders(shared)
	} else if sharing && !a.store.Status().Up {
		unshared = nil // the store has logged that it is away
	}
	_, uncut := a.enforceBlocks()
	if !a.stopping.Load() { // the file may be a successor's by now
		unsaved = a.saveOrders()
	}
	return errors.Join(unshared, uncut, unsaved)
}

// shareOrders takes in what the store has, and gives it what it lacks. If two
// nodes write at once, the one whose order was lost writes again next time.
func (a *agent) shareOrders(shared []byte) error {
	news, err := a.desk.book.Merge(shared, time.Now())
	if err != nil {
		return fmt.Errorf("the store's orders: %w", err)
	}
	var errs []error
	for _, order := range news {
		if order.Kind != orders.Block {
			errs = append(errs, a.forget(order, nil))
		}
	}
	own := a.desk.book.Encode()
	if !bytes.Equal(own, shared) {
		err = a.store.WriteOrders(own, orders.Memory)
	}
	if err == nil {
		a.desk.shared = own
	}
	return errors.Join(append(errs, err)...)
}

// setBlocks tells the guard, the status and the metrics of the blocks that hold.
func (a *agent) setBlocks() []orders.Order {
	holding := a.desk.book.Holding(time.Now())
	blocks := make([]decide.Block, len(holding))
	for i, o := range holding {
		blocks[i] = decide.Block{Function: o.Subject, Until: o.Until}
	}
	a.guard.SetBlocks(blocks)
	a.desk.inForce.Store(&holding)
	return holding
}

// enforceBlocks acts on each block that is new to this agent or has ended, and
// returns how many connections it has cut. The guard hears first, so that a client
// which connects again is refused.
func (a *agent) enforceBlocks() (cut int, err error) {
	before := a.desk.enforced
	a.desk.enforced = map[string]time.Time{}
	var errs []error
	for _, block := range a.setBlocks() {
		a.desk.enforced[block.Subject] = block.Given
		if !before[block.Subject].Equal(block.Given) {
			n, err := a.beginBlock(block)
			cut, errs = cut+n, append(errs, err)
		}
		a.tellPods(block) // each time, for the pods that have started since
		delete(before, block.Subject)
	}
	for function := range before {
		a.Logger.Info("function unblocked", "function", function)
	}
	return cut, errors.Join(errs...)
}

func (a *agent) beginBlock(block orders.Order) (cut int, err error) {
	attrs := []any{"function", block.Subject}
	if !block.Until.IsZero() {
		attrs = append(attrs, "until", block.Until.UTC().Format(time.RFC3339))
	}
	if !a.stopping.Load() { // a successor cuts for itself
		cut, err = a.gate.Cut(block.Subject)
	}
	a.Logger.Warn("function blocked", append(attrs, "connections_cut", cut)...)
	return cut, err
}

// tellPods puts an Event on each pod that a block cuts off.
func (a *agent) tellPods(block orders.Order) {
	if a.pods == nil || a.stopping.Load() {
		return
	}
	all := a.roster.Functions()
	key, _ := functionOf(all, block.Subject)
	var cgroups []string
	for _, f := range all {
		if f.Name == key {
			for _, member := range f.Members {
				cgroups = append(cgroups, member.Path)
			}
		}
	}
	a.pods.Blocked(cgroups, decide.Block{Function: block.Subject, Until: block.Until}, block.Given)
}

// forget carries out a reset. An error comes from the store. The counters of the functions
// in known are reset in the store even if this node's table has nothing under them. Only the
// node that gives the order may pass known. A node that starts later and did so would reset
// the budget a second time.
func (a *agent) forget(order orders.Order, known []functions.Function) error {
	var reset limiter.Reset
	switch order.Kind {
	case orders.ResetTrace:
		reset.Trace, _ = trace.ParseID(order.Subject) // one that is not valid matches no count
		a.Logger.Info("counts reset", "trace_id", order.Subject)
	case orders.ResetFunction:
		reset.Function = order.Subject
		if key, found := functionOf(a.roster.Functions(), order.Subject); found && key != order.Subject {
			reset.Function, reset.Value = key, order.Subject[len(key+"/"):]
		}
		a.Logger.Info("counts reset", "function", order.Subject)
	default: // a later release has given it
		return nil
	}
	if a.store == nil {
		a.table.Forget(reset)
		return nil
	}
	return a.store.Forget(reset, strconv.FormatInt(order.Given.UnixNano(), 10), countersOf(known, reset.Function)...)
}

// countersOf returns the counters that the policies now give to a function, or to all
// if name is empty.
func countersOf(all []functions.Function, name string) []limiter.Counter {
	counters := map[limiter.Counter]bool{}
	for _, f := range all {
		if name != "" && f.Name != name {
			continue
		}
		add := func(p *policy.Policy, scope string) {
			for _, rule := range p.Rules {
				counters[limiter.Counter{Name: rule.Counter, Scope: scope, TTL: rule.TTL, Observe: p.Observe}] = true
			}
		}
		add(f.Policy, "")
		for _, member := range f.Members {
			var namespace string
			if member.Policy.Pods != nil {
				namespace, _, _ = strings.Cut(member.Pod, "/")
			}
			add(member.Policy, namespace)
		}
	}
	return slices.Collect(maps.Keys(counters))
}
