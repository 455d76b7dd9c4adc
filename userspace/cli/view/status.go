package view

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/admin"
)

// Status shows the agent, its functions, their peaks, and what needs attention.
func Status(w io.Writer, s *admin.Status, now time.Time) error {
	var p page
	p.row(headline(s, now))
	if s.Store != nil && s.Store.Up {
		p.line("Counts are shared through %s.", s.Store.Address)
	}
	p.row()
	if len(s.Functions) == 0 {
		p.line("No function is guarded: no policy in %s selects anything yet.", s.PolicyDir)
	} else {
		p.row("FUNCTION", "STATE", "ALLOWED", "REFUSED", "WOULD REFUSE", "UNMATCHED", "OPEN", "ATTACHED TO")
	}
	for _, f := range s.Functions {
		p.row(f.Name, state(f), f.Stats.Allowed, f.Stats.Refused, f.Stats.WouldRefuse, f.Stats.Unmatched, f.OpenConnections, attachments(f))
	}
	p.table(blockTable(s.Blocks, now))

	if slices.ContainsFunc(s.Functions, func(f admin.Function) bool { return len(f.Stats.Budgets) > 0 }) {
		p.row()
		p.row("FUNCTION", "BUDGET", "LIMIT", "PEAK", "OVER BUDGET")
	}
	for _, f := range s.Functions {
		for _, b := range f.Stats.Budgets {
			p.row(f.Name, b.Budget, limitText(b.Limit), b.Peak, b.Refusals)
		}
	}

	if slices.ContainsFunc(s.Functions, func(f admin.Function) bool { return len(f.Stats.Unread) > 0 }) {
		p.row()
		p.row("FUNCTION", "UNREAD HOST", "SENT")
	}
	for _, f := range s.Functions {
		for _, host := range f.Stats.Unread {
			p.row(f.Name, host.Host, sizeText(float64(host.SentBytes)))
		}
	}

	if all := notes(s, now); len(all) > 0 {
		p.row()
		for _, note := range all {
			p.row("! " + note)
		}
	}
	return p.writeTo(w)
}

func headline(s *admin.Status, now time.Time) string {
	ready := "ready"
	if !s.Ready {
		ready = "NOT READY"
	}
	return fmt.Sprintf("egress-guard %s, pid %d, up %s, %s, %d of %d traces",
		s.Version, s.PID, span(now.Sub(s.Started)), ready, s.TableEntries, s.TableCapacity)
}

func state(f admin.Function) string {
	switch {
	case f.Blocked && (f.Guarded || f.Waiting):
		return "BLOCKED"
	case f.Waiting:
		return "waiting"
	case !f.Guarded:
		return "UNGUARDED"
	case f.Observe:
		return "observing"
	}
	return "enforcing"
}

// attachments names the first few interfaces that have the TC program.
func attachments(f admin.Function) string {
	const shown = 3
	var names []string
	for _, ns := range f.Namespaces {
		names = append(names, ns.Interfaces...)
	}
	slices.Sort(names)
	names = slices.Compact(names)
	if len(names) > shown {
		names = append(names[:shown], fmt.Sprintf("%d more", len(names)-shown))
	}
	text := strings.Join(names, ", ")
	switch {
	case len(f.Namespaces) == 0:
		return "-"
	case text == "":
		text = "loopback"
	}
	if len(f.Namespaces) > 1 {
		text += " in " + Count(len(f.Namespaces), "namespace")
	}
	return text
}

// notes returns all that is not as it should be, and all traffic not counted.
func notes(s *admin.Status, now time.Time) []string {
	var all []string
	if !s.Ready {
		all = append(all, "not ready: "+s.NotReady)
	}
	if s.Store != nil && !s.Store.Up {
		all = append(all, fmt.Sprintf("degraded: the store %s has been away for %s, so this node counts alone: %s",
			s.Store.Address, span(now.Sub(s.Store.Since)), s.Store.Error))
	}
	for _, fault := range s.PolicyErrors {
		all = append(all, new(policy.Error(fault)).Error())
	}
	all = append(all, s.Warnings...)
	for _, f := range s.Functions {
		for _, note := range functionNotes(f) {
			all = append(all, f.Name+": "+note)
		}
	}
	return all
}

func functionNotes(f admin.Function) []string {
	var all []string
	switch {
	case f.Waiting && len(f.Selects) > 0:
		all = append(all, "waiting for the cgroup "+strings.Join(f.Selects, " or "))
	case f.Reason != "":
		all = append(all, f.Reason)
	}
	if f.TracesFallback != "" {
		all = append(all, "traces: received acts as any: "+f.TracesFallback)
	}
	if name := f.Stats.Untraced.Header; name != "" {
		all = append(all, fmt.Sprintf("its calls count as untraced: they carry %s and no traceparent; add %[1]s to the policy's traceHeaders", name))
	}
	if f.Stats.Untraced.DropsTraces {
		all = append(all, "its calls count as untraced: it receives traces and does not pass them on; "+
			"turn propagation on as docs/handling-429.md shows, or set traces: inherited")
	}
	if f.EndsTLS {
		all = append(all, "it ends TLS itself, so the calls that arrive over TLS cannot be read or charged there")
	}
	if f.InheritsListener {
		all = append(all, "its listening socket was opened in another cgroup, so its arrivals cannot be read or charged: let it open the socket itself")
	}
	for _, c := range []struct {
		n          uint64
		noun, rest string
	}{
		{uint64(f.UnguardedConnections), "open connection", "unguarded: older than the policy or the agent"},
		{f.Kernel.Direct, "connection", "passed uncounted while no agent ran"},
		{f.Kernel.Denied, "connection", "denied while no agent could guard it"},
		{f.Kernel.Unguardable, "connection", "could not be guarded"},
		{f.Kernel.QUICRefused, "QUIC datagram", "refused, so that the client falls back to TCP"},
		{f.Stats.Connections["tls"], "TLS connection", "uninspected: only traced calls that reach a guarded function are counted; tls.inspect counts all"},
		{f.Stats.Connections["opaque"], "connection", "uninspected: not HTTP"},
		{f.Stats.MadeUp, "request", "charged as untraced: the function made up the trace id"},
	} {
		if c.n > 0 {
			all = append(all, Count(c.n, c.noun)+" "+c.rest)
		}
	}
	for _, limit := range slices.Sorted(maps.Keys(f.Stats.Limits)) {
		all = append(all, fmt.Sprintf("hit the limit %s %s; see docs/limits.md", limit, Count(f.Stats.Limits[limit], "time")))
	}
	return all
}

func span(d time.Duration) string { return d.Round(time.Second).String() }
