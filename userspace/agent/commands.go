package agent

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/admin"
	"egress-guard/userspace/agent/orders"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/wire/trace"
)

// Block implements [admin.Orders].
func (a *agent) Block(order admin.Order) (admin.Receipt, error) {
	a.desk.Lock()
	defer a.desk.Unlock()
	if err := a.checkFunction(order.Subject); err != nil {
		return admin.Receipt{}, err
	}
	now := time.Now()
	block := orders.Order{Kind: orders.Block, Subject: order.Subject, Since: now}
	if last := a.desk.book.Block(order.Subject); last.Holds(now) {
		block.Since = last.Since
	}
	if order.For > 0 {
		block.Until = now.Add(order.For)
	}
	receipt := admin.Receipt{Block: new(describeBlock(a.desk.book.Give(block, now)))}
	a.carryOut(&receipt)
	if key, found := functionOf(a.roster.Functions(), order.Subject); found && key != order.Subject {
		if value := order.Subject[len(key+"/"):]; !a.guard.HasValue(key, value) {
			receipt.Warnings = append(receipt.Warnings,
				fmt.Sprintf("On this node %s has made no recent call with the value %q. Check the name in 'egress-guard top'.", key, value))
		}
	}
	return receipt, nil
}

// Unblock implements [admin.Orders].
func (a *agent) Unblock(order admin.Order) (admin.Receipt, error) {
	a.desk.Lock()
	defer a.desk.Unlock()
	var receipt admin.Receipt
	now := time.Now()
	if last := a.desk.book.Block(order.Subject); last.Holds(now) {
		receipt.Block = new(describeBlock(last))
	} else if err := a.checkFunction(order.Subject); err != nil {
		return receipt, err
	}
	// This also ends a block that another node has made, and this one has not heard of.
	a.desk.book.Give(orders.Order{Kind: orders.Block, Subject: order.Subject, Until: now.Add(-clockSlack)}, now)
	a.carryOut(&receipt)
	return receipt, nil
}

// clockSlack dates the end of a block back, so that it has also ended on a node
// whose clock is behind.
const clockSlack = time.Hour

// Reset implements [admin.Orders].
func (a *agent) Reset(order admin.Order) (admin.Receipt, error) {
	a.desk.Lock()
	defer a.desk.Unlock()
	var receipt admin.Receipt
	reset := orders.Order{Kind: orders.ResetFunction, Subject: order.Subject}
	if unknown := a.checkFunction(order.Subject); unknown != nil {
		id, err := trace.ParseID(order.Subject)
		if err != nil {
			return receipt, fmt.Errorf("that is no trace id, and %w", unknown)
		}
		reset.Kind, reset.Subject, receipt.Trace = orders.ResetTrace, id.String(), true
	}
	err := a.forget(a.desk.book.Give(reset, time.Now()), a.roster.Functions())
	a.carryOut(&receipt)
	if err != nil {
		receipt.Shared, receipt.StoreError = false, err.Error()
	}
	return receipt, nil
}

// carryOut puts a changed book in force on this node, and only then turns to the
// store, which may be slow.
func (a *agent) carryOut(receipt *admin.Receipt) {
	var uncut error
	receipt.Cut, uncut = a.enforceBlocks()
	if err := errors.Join(uncut, a.saveOrders()); err != nil {
		receipt.Warnings = strings.Split(err.Error(), "\n")
	}
	if a.store == nil {
		return
	}
	shared, err := a.store.ReadOrders()
	if err == nil {
		err = a.shareOrders(shared)
	}
	if err != nil {
		receipt.StoreError = err.Error()
	} else {
		receipt.Shared = true
	}
}

// checkFunction returns an error, with the nearest name, unless an order can be
// about this one.
func (a *agent) checkFunction(name string) error {
	all := a.roster.Functions()
	if _, found := functionOf(all, name); found {
		return nil
	}
	var names []string
	for _, f := range all {
		names = append(names, f.Name)
	}
	for _, block := range a.desk.blocks() {
		names = append(names, block.Subject)
	}
	switch {
	case slices.Contains(names, name):
		return nil
	case len(names) == 0:
		return fmt.Errorf("this node has no function %q, nor any other", name)
	}
	return fmt.Errorf("this node has no function %q; did you mean %q?", name, policy.Nearest(name, names))
}

// functionOf returns the function that has a name, or that splits its counts so
// that the name is its key/value. Names may hold slashes, so the longest wins.
func functionOf(all []functions.Function, name string) (key string, found bool) {
	for _, f := range all {
		if f.Name == name {
			return name, true
		}
		if value, ok := strings.CutPrefix(name, f.Name+"/"); ok && value != "" && len(f.Name) > len(key) && f.Policy.Splits() {
			key, found = f.Name, true
		}
	}
	return key, found
}

func describeBlock(o orders.Order) admin.Block {
	return admin.Block{Function: o.Subject, Since: o.Since, Until: o.Until}
}
