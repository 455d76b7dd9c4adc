package agent

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"

	"egress-guard/policy"
	"egress-guard/userspace/agent/upgrade"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/linux/disk"
	"egress-guard/userspace/linux/turns"
	"egress-guard/userspace/proxy/ca"
)

// loadPolicies reads the policies for the start. A broken file stops it, unless
// --keep-going is set, or a predecessor has a good version of that file in force.
// A policy that the predecessor enforces, and this agent could not, always stops it.
func (a *agent) loadPolicies(previous *upgrade.Predecessor) (*policy.Set, error) {
	takeover := previous != nil
	if a.CADir != "" {
		var err error
		if a.authority, err = ca.Open(a.CADir); err != nil {
			return nil, err
		}
	}
	a.policies = policy.NewDir(a.PolicyDir, a.checkPolicy)
	var inherited map[string][]byte
	if takeover || a.KeepGoing {
		var err error
		if inherited, err = a.lastGoodPolicies(previous); err != nil {
			a.Logger.Warn("cannot read the last good policies", "error", err)
		}
		a.policies.Inherit(inherited)
	}
	set, err := a.policies.Load()
	if err != nil {
		return nil, err
	}
	var fatal []error
	for _, fault := range set.Errors {
		inForce := slices.ContainsFunc(set.Policies, func(p *policy.Policy) bool { return p.File == fault.File && a.hasFlagsFor(p) })
		lost := takeover && !inForce && inherited[filepath.Base(fault.File)] != nil
		if lost || !a.KeepGoing && (!takeover || !inForce) {
			fatal = append(fatal, fault)
		}
	}
	if len(fatal) > 0 {
		return nil, errors.Join(fatal...)
	}
	a.logFaults(set, &policy.Set{})
	if a.watcher, err = a.policies.NewWatcher(); err != nil {
		return nil, err
	}
	a.onClose(a.watcher.Close)
	return set, nil
}

// hasFlagsFor reports whether a last good version would have its effect here.
func (a *agent) hasFlagsFor(p *policy.Policy) bool {
	return (p.Pods == nil || a.NodeName != "") && (len(p.Inspect) == 0 || a.authority != nil)
}

// checkPolicy finds what this agent, with its flags, could not enforce.
func (a *agent) checkPolicy(p *policy.Policy) error {
	if p.Pods != nil && a.NodeName == "" {
		return &policy.Error{
			File: p.File, Line: p.SelectorLine(),
			Message: "pods are known only in Kubernetes; start the agent with --node-name, or select by cgroup",
		}
	}
	for _, host := range p.Inspect {
		if a.authority == nil {
			return errors.New("tls.inspect needs a CA; make one with 'egress-guard ca init', and start the agent with --ca-dir")
		}
		if err := a.authority.CanSign(host); err != nil {
			return err
		}
	}
	return nil
}

func (a *agent) reload(set *policy.Set) {
	previous, before := a.roster.Policies(), a.roster.Functions()
	a.roster.Apply(set)
	a.reviewUnread(before)
	a.gate.Rescan()
	// A successor that hangs must not hold up the next reload.
	a.background(func() { a.succession.WhileOwner(a.savePolicies) })
	a.logFaults(set, previous)
	a.Logger.Info("policies reloaded", "policies", len(set.Policies), "errors", len(set.Errors))
}

// reviewUnread applies the policies to the open TLS connections that are not inspected. The
// guard sees no further request on those, so it cuts the ones that are no longer allowed.
func (a *agent) reviewUnread(before []functions.Function) {
	if a.stopping.Load() {
		return // the policies in force may be a successor's
	}
	cut, err := a.gate.ReviewUnread(before, a.arrivals.TLSServer)
	if cut > 0 {
		a.Logger.Info("cut unread connections that now meet a budget of 0, or whose host is now inspected", "connections_cut", cut)
	}
	if err != nil {
		a.Logger.Warn("cannot bring the policies to all unread connections", "error", err)
	}
}

func (a *agent) logFaults(set, previous *policy.Set) {
	for _, p := range set.Policies {
		turns.Breathe()
		if !slices.Contains(previous.Policies, p) {
			for _, warning := range p.Warnings() {
				a.Logger.Warn("a rule cannot work as written", "warning", warning)
			}
		}
	}
	for _, fault := range set.Errors {
		a.Logger.Error("a policy is broken; its last good version, if any, stays in force", "error", fault)
	}
	if len(set.Policies) == 0 {
		a.Logger.Warn("no policy is in force, so nothing is guarded", "policyDir", a.PolicyDir)
	}
}

// lastGoodPolicies returns the text of what the last agent had in force, by file name.
func (a *agent) lastGoodPolicies(previous *upgrade.Predecessor) (files map[string][]byte, _ error) {
	if previous != nil && previous.Policies != nil {
		return previous.Policies, nil
	}
	raw, err := a.readState(filepath.Join(a.StateDir, policiesFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(raw, &files); err != nil {
		return nil, fmt.Errorf("%s: %w", policiesFile, err)
	}
	return files, nil
}

// savePolicies keeps the last good policies for the next agent.
func (a *agent) savePolicies() {
	raw, _ := json.Marshal(a.policies.LastGood()) // a map of strings to bytes always marshals
	disk.State.Write(filepath.Join(a.StateDir, policiesFile), raw)
}
