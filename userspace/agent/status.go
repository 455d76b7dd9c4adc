package agent

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"egress-guard/policy"
	"egress-guard/userspace/admin"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/gate/namespaces"
	"egress-guard/userspace/linux/disk"
)

// healthy returns an error if the agent should be restarted.
func (a *agent) healthy() error {
	if a.announced.Load() && a.gate.Stalled() {
		return errors.New("the agent is stalled, so onAgentDown applies")
	}
	return nil
}

// ready returns nil while the policies are really in force.
func (a *agent) ready() error {
	if !a.announced.Load() {
		return errors.New("the agent is starting")
	}
	if a.stopping.Load() {
		return errors.New("the agent is stopping")
	}
	if a.pods != nil && a.roster.Policies().HasPods() && !a.pods.Synced() {
		return errors.Join(errors.New("the node's pods have not been listed yet"), a.pods.Err())
	}
	if failing := a.failing(); len(failing) > 0 { // anyone can read /readyz, so the error names no function
		return fmt.Errorf("a fault of the agent's leaves functions unguarded (%d); 'egress-guard status' says why", len(failing))
	}
	return a.healthy()
}

// Status implements admin.Agent. It looks at the host afresh.
func (a *agent) Status() admin.Status {
	status := admin.Status{
		Version: a.Version, PID: os.Getpid(), Started: a.started, Ready: true,
		CgroupRoot: a.CgroupRoot, PolicyDir: a.PolicyDir, MetricsAddr: a.metrics.listener.Addr().String(),
		PolicyErrors: describeFaults(a.roster.Policies().Errors),
		Warnings:     a.roster.Warnings(),
		TableEntries: a.table.Len(), TableCapacity: a.table.Cap(),
		Functions: []admin.Function{},
	}
	warn := func(err error) {
		if err != nil {
			status.Warnings = append(status.Warnings, err.Error())
		}
	}
	if err := a.ready(); err != nil {
		status.Ready, status.NotReady = false, err.Error()
	}
	if a.authority != nil {
		status.CACert = a.authority.Certificate()
	}
	if a.store != nil {
		status.Store = new(admin.Store(a.store.Status()))
	}
	if a.pods != nil {
		warn(a.pods.Err())
	}
	if err := disk.State.Err(); err != nil {
		warn(fmt.Errorf("cannot write to the state directory, so a crash would leave settings behind and lose the last good policies: %w", err))
	}

	blocked := map[string]bool{}
	for _, block := range a.desk.blocks() {
		status.Blocks, blocked[block.Subject] = append(status.Blocks, describeBlock(block)), true
	}

	functions := a.gate.Scan()
	unguarded, err := a.gate.Unguarded(functions)
	warn(err)
	tallies, err := a.datapath.Tallies(a.roster.Names())
	warn(err)
	stats := map[string]decide.FunctionStats{}
	for _, s := range a.guard.Stats() {
		stats[s.Function] = s
	}
	for _, f := range functions {
		function := describe(f)
		function.Blocked = blocked[f.Name]
		function.TracesFallback = a.arrivals.Fallback(f.Name)
		function.EndsTLS = a.arrivals.EndsTLS(f.Name)
		function.InheritsListener = !f.Policy.IgnoreArrivals && a.arrivals.InheritsListener(f.Name)
		function.OpenConnections, function.UnguardedConnections = a.datapath.OpenConnections(f.Name), unguarded[f.Name]
		function.Kernel, function.Stats = admin.Tally(tallies[f.Name]), describeStats(stats[f.Name])
		status.Functions = append(status.Functions, function)
	}
	return status
}

func describe(f namespaces.Function) admin.Function {
	function := admin.Function{
		Name: f.Name, Policy: f.Policy.File, Observe: f.Policy.Observe, Inspects: f.Policy.Inspect,
		Waiting: len(f.Members) == 0, Reason: strings.Join(f.Problems, "; "),
		Selects: f.Policy.Cgroups, Cgroups: []string{}, Namespaces: []admin.Namespace{},
	}
	if function.Waiting {
		function.Reason = "waiting: no cgroup is selected yet"
	}
	function.Guarded = function.Reason == ""
	for _, namespace := range f.Namespaces {
		function.Namespaces = append(function.Namespaces, admin.Namespace(namespace))
	}
	for _, member := range f.Members {
		if member.Top {
			function.Cgroups = append(function.Cgroups, member.Path)
		}
		if member.Pod != "" && !slices.Contains(function.Pods, member.Pod) {
			function.Pods = append(function.Pods, member.Pod)
		}
	}
	return function
}

func describeFaults(faults []*policy.Error) []admin.PolicyError {
	described := make([]admin.PolicyError, len(faults))
	for i, fault := range faults {
		described[i] = admin.PolicyError(*fault)
	}
	return described
}

func describeStats(s decide.FunctionStats) admin.Stats {
	stats := admin.Stats{
		Function: s.Function, Allowed: s.Allowed, Refused: s.Refused, WouldRefuse: s.WouldRefuse,
		Unmatched: s.Unmatched, MadeUp: s.MadeUp, Connections: s.Connections, Limits: s.Limits,
		Budgets: describeBudgets(s.Budgets), Untraced: admin.Untraced(s.Untraced),
	}
	for _, v := range s.Values {
		stats.Values = append(stats.Values, admin.Value{
			Function: v.Function, Allowed: v.Allowed, Refused: v.Refused, WouldRefuse: v.WouldRefuse, Budgets: describeBudgets(v.Budgets),
		})
	}
	for _, host := range s.Unread {
		stats.Unread = append(stats.Unread, admin.UnreadHost{Host: host.Host, SentBytes: host.Bytes})
	}
	for _, path := range s.Paths {
		stats.Paths = append(stats.Paths, admin.Path(path))
	}
	return stats
}

func describeBudgets(budgets []decide.BudgetStats) (described []admin.Budget) {
	for _, budget := range budgets {
		described = append(described, admin.Budget(budget))
	}
	return described
}

// noteProblems logs the functions that have become unguarded.
func (a *agent) noteProblems(functions []namespaces.Function) {
	troubled := map[string]bool{}
	for _, f := range *a.scanned.Swap(&functions) {
		troubled[f.Name] = len(f.Problems) > 0
	}
	for _, f := range functions {
		if len(f.Problems) > 0 && !troubled[f.Name] {
			a.Logger.Warn("a function is not guarded", "function", f.Name, "reason", strings.Join(f.Problems, "; "))
		}
	}
}

// noteScan is noteProblems, and drops the kernel's counts of functions that are gone.
func (a *agent) noteScan(functions []namespaces.Function) {
	a.noteProblems(functions)
	if err := disk.State.Err(); err != nil && a.complaints.Allow("disk") {
		a.Logger.Warn("cannot write to the state directory; guarding goes on", "error", err)
	}
	if a.stopping.Load() {
		return // the counts may be a successor's by now
	}
	if err := a.datapath.PruneTallies(a.roster.Names()); err != nil {
		a.Logger.Warn("cannot prune the kernel's counts", "error", err)
	}
}
