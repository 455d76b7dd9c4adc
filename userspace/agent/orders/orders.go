// Package orders keeps what operators have commanded: blocks, and resets.
//
// A [Book] has the latest order about each subject. Agents pass their books to
// each other through the state directory and the shared store, and merge what
// they read. So all nodes come to agree in whatever order that happens, and a
// store that has lost its data ends no block. The price is that an order has to
// be remembered after its effect has ended, or an older one would come back.
package orders

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"time"
)

// Memory is how long a block is remembered after its end. A node that has been
// cut off for longer brings back a block whose end it has missed.
const Memory = 30 * 24 * time.Hour

// resetMemory is how long nodes have to hear of a reset.
const resetMemory = time.Minute

// Kind says what an order does.
type Kind string

// The kinds. To unblock a function is to give it a block that has ended.
const (
	Block         Kind = "block"
	ResetFunction Kind = "resetFunction"
	ResetTrace    Kind = "resetTrace"
)

// An Order is one command. Its JSON is stored, so fields may only be added.
type Order struct {
	Kind    Kind   `json:"kind"`
	Subject string `json:"subject"` // a function, or a trace id
	// Given says which of two orders about one subject counts: the later.
	Given time.Time `json:"given"`
	// Since and Until bound a block. Until is zero if it has no end.
	Since time.Time `json:"since,omitzero"`
	Until time.Time `json:"until,omitzero"`
}

// Holds reports whether the order is a block that has not ended.
func (o Order) Holds(now time.Time) bool {
	return o.Kind == Block && (o.Until.IsZero() || now.Before(o.Until))
}

func (o Order) outdated(now time.Time) bool {
	if o.Kind == Block {
		return !o.Until.IsZero() && now.Sub(o.Until) > Memory
	}
	return now.Sub(o.Given) > resetMemory
}

type topic struct {
	kind    Kind
	subject string
}

// A Book has the latest order of each kind about each subject. It is not safe
// for concurrent use.
type Book map[topic]Order

// Block returns a function's latest block, which may have ended.
func (b Book) Block(function string) Order { return b[topic{Block, function}] }

// Give enters a new order. It replaces the last one even if that came from a
// node whose clock is ahead.
func (b Book) Give(o Order, now time.Time) Order {
	about := topic{o.Kind, o.Subject}
	o.Given = now.Round(0) // other nodes compare it by the wall clock alone
	if last := b[about].Given; !o.Given.After(last) {
		o.Given = last.Add(time.Nanosecond)
	}
	b[about] = o
	return o
}

// Merge enters the orders of an encoded book that are later than its own, and
// returns them. It also drops the orders that need no more remembering.
func (b Book) Merge(encoded []byte, now time.Time) (news []Order, err error) {
	maps.DeleteFunc(b, func(_ topic, o Order) bool { return o.outdated(now) })
	if len(encoded) == 0 {
		return nil, nil
	}
	var others []Order
	if err := json.Unmarshal(encoded, &others); err != nil {
		return nil, err
	}
	for _, o := range others {
		if about := (topic{o.Kind, o.Subject}); o.Given.After(b[about].Given) && !o.outdated(now) {
			b[about] = o
			news = append(news, o)
		}
	}
	return news, nil
}

// Encode returns the same bytes for the same orders on every node, and none for
// an empty book.
func (b Book) Encode() []byte {
	if len(b) == 0 {
		return nil
	}
	all := b.sorted()
	for i, o := range all {
		all[i].Given, all[i].Since, all[i].Until = o.Given.UTC(), o.Since.UTC(), o.Until.UTC()
	}
	encoded, _ := json.Marshal(all) // a duration cannot reach a year that JSON refuses
	return encoded
}

// Holding returns the blocks that have not ended, by function.
func (b Book) Holding(now time.Time) []Order {
	return slices.DeleteFunc(b.sorted(), func(o Order) bool { return !o.Holds(now) })
}

func (b Book) sorted() []Order {
	return slices.SortedFunc(maps.Values(b), func(x, y Order) int {
		return cmp.Or(cmp.Compare(x.Kind, y.Kind), cmp.Compare(x.Subject, y.Subject))
	})
}
