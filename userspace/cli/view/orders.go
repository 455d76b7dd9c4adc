package view

import (
	"fmt"
	"io"
	"time"

	"egress-guard/userspace/admin"
)

// Blocked says what the block command did.
func Blocked(w io.Writer, r *admin.Receipt, now time.Time) error {
	var p page
	p.line("Blocked %s %s. Cut %s on this node.", r.Block.Function, blockEnd(*r.Block, now), Count(r.Cut, "connection"))
	p.reach(r, "The other nodes follow once it is back; until then, run this on each of them.")
	return p.writeTo(w)
}

// Unblocked says what the unblock command did.
func Unblocked(w io.Writer, function string, r *admin.Receipt, now time.Time) error {
	var p page
	if r.Block == nil {
		p.line("%s was not blocked.", function)
	} else {
		p.line("Unblocked %s after %s.", function, span(now.Sub(r.Block.Since)))
	}
	p.reach(r, "The other nodes follow once it is back; until then, run this on each of them.")
	return p.writeTo(w)
}

// Reset says what the reset command did.
func Reset(w io.Writer, subject string, r *admin.Receipt) error {
	var p page
	if r.Trace {
		p.line("Reset the local and lifetime counts of trace %s.", subject)
	} else {
		p.line("Reset the global and total counts of %s.", subject)
	}
	p.reach(r, "Run this again once it is back.")
	return p.writeTo(w)
}

// reach says which nodes an order has reached, and what went wrong.
func (p *page) reach(r *admin.Receipt, advice string) {
	switch {
	case r.Shared:
		p.line("The other nodes follow through the store within 2s.")
	case r.StoreError != "":
		p.line("! This acted on this node alone: %s. %s", r.StoreError, advice)
	}
	for _, warning := range r.Warnings {
		p.row("! " + warning)
	}
}

func blockEnd(b admin.Block, now time.Time) string {
	if b.Until.IsZero() {
		return "until 'egress-guard unblock'"
	}
	return fmt.Sprintf("until %s (%s from now)", b.Until.UTC().Format(time.RFC3339), span(b.Until.Sub(now)))
}

// blockTable lists who is cut off, and until when.
func blockTable(blocks []admin.Block, now time.Time) table {
	t := table{header: []any{"BLOCKED", "SO FAR", "LASTS"}}
	for _, b := range blocks {
		t.rows = append(t.rows, []any{b.Function, span(now.Sub(b.Since)), blockEnd(b, now)})
	}
	return t
}
