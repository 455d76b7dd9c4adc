// Package rig builds small worlds in which tests drive the real binary on the
// real kernel. It needs root, and touches only namespaces and cgroups of its own.
//
//	node := rig.NewNode(t)
//	api := node.Remote().Serve(80, nil)
//	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 3, global: 5"))
//	agent := node.Start()
//	a := node.Function("/fn/a") // or node.Container("/fn/a")
//	rig.Equal(t, "admitted", a.Admitted(10, api.URL, rig.NewTrace()), 3)
//
// Each test has its own network, so tests run in parallel and use any port:
//
//	container ── node ── router ── remote host
//	             node ──┘
//
// Helpers fail the test when they cannot do their job, so call them from the
// test's goroutine. Those that return an error are for any goroutine. All is
// removed when the test ends, and a failed test prints what its processes wrote.
//
// The binary is built once per run, or taken from $EGRESS_GUARD_TEST_BINARY.
// The last release is built by make, or taken from $EGRESS_GUARD_TEST_RELEASED.
// Go's test cache cannot see them, so pass -count=1. Under emulation, set
// $EGRESS_GUARD_TEST_SLOW=1 for smaller counts and longer waits.
package rig

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"os"
	"testing"
	"time"
)

// Slow reports that the tests run under emulation.
var Slow = os.Getenv("EGRESS_GUARD_TEST_SLOW") == "1"

// Patience is how long a helper waits for something that should happen at once.
var Patience = Scale(45*time.Second, 5*time.Minute)

// Scale chooses between the value for real hardware and that for emulation.
func Scale[T any](native, emulated T) T {
	if Slow {
		return emulated
	}
	return native
}

// Check ends the test if err is not nil.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Equal fails the test, and lets it go on, unless got is want.
func Equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// Eventually waits until done reports true.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	Await(t, what, done, true)
}

// Await waits until get returns want.
func Await[T comparable](t testing.TB, what string, get func() T, want T) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for pause := 2 * time.Millisecond; ; pause = min(2*pause, Scale(100*time.Millisecond, time.Second)) {
		got := get()
		if got == want {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("%s: got %v, want %v, after %v", what, got, want, Patience)
		}
		time.Sleep(pause)
	}
}

// Context returns a context that ends after Patience, or with the test.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	t.Cleanup(cancel)
	return ctx
}

// Policy returns the text of a policy with one rule, which matches every
// request and has a window that outlasts any test. Each of more is a further
// top-level line. An empty key is left out.
func Policy(key, cgroup, budget string, more ...string) string {
	text := fmt.Sprintf("cgroup: %q\nrules:\n  - {matches: \".*\", ttl: 3600, budget: {%s}}\n", cgroup, budget)
	if key != "" {
		text += fmt.Sprintf("key: %q\n", key)
	}
	for _, line := range more {
		text += line + "\n"
	}
	return text
}

// Trace is a W3C trace id in hex.
type Trace string

// Untraced stands for a request without a traceparent.
const Untraced Trace = ""

// NewTrace returns a trace id that nothing has used.
func NewTrace() Trace {
	var id [16]byte
	_, _ = rand.Read(id[:]) // never fails
	return Trace(hex.EncodeToString(id[:]))
}

// Parent returns a traceparent value for the trace.
func (id Trace) Parent() string { return "00-" + string(id) + "-00f067aa0ba902b7-01" }
