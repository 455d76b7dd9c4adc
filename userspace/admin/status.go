package admin

import (
	"time"

	"egress-guard/loader"
	"egress-guard/policy"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/gate"
	"egress-guard/userspace/limiter/store"
)

// Status is the agent as it stands. Its JSON is what 'status --json' prints.
type Status struct {
	Version string    `json:"version"`
	PID     int       `json:"pid"`
	Started time.Time `json:"started"`
	Ready   bool      `json:"ready"`
	// NotReady says why, if it is not.
	NotReady string `json:"notReady,omitempty"`

	CgroupRoot   string          `json:"cgroupRoot"`
	PolicyDir    string          `json:"policyDir"`
	MetricsAddr  string          `json:"metricsAddr"`
	PolicyErrors []*policy.Error `json:"policyErrors"`
	// Warnings are about no one function: a tie, a pod that is not known.
	Warnings []string `json:"warnings,omitempty"`

	TableEntries  int           `json:"tableEntries"`
	TableCapacity int           `json:"tableCapacity"`
	Store         *store.Status `json:"store,omitempty"`

	Functions []Function `json:"functions"`
}

// Function is one function, and whether it is really guarded.
type Function struct {
	Name    string `json:"name"`
	Policy  string `json:"policy"` // the file
	Observe bool   `json:"observe"`

	// Guarded says that its new connections are steered. If they are not, Reason
	// says why; Waiting, that it only has no cgroup yet.
	Guarded bool   `json:"guarded"`
	Waiting bool   `json:"waiting"`
	Reason  string `json:"reason,omitempty"`
	// TracesFallback says why "traces: received" acts as "any" for now.
	TracesFallback string `json:"tracesFallback,omitempty"`

	// Selects has the policy's paths and globs, and Cgroups what they matched.
	Selects    []string         `json:"selects,omitempty"`
	Cgroups    []string         `json:"cgroups"`
	Pods       []string         `json:"pods,omitempty"`
	Namespaces []gate.Namespace `json:"namespaces"`

	OpenConnections int `json:"openConnections"`
	// UnguardedConnections are open, and older than the policy or the agent.
	UnguardedConnections int                  `json:"unguardedConnections"`
	Kernel               loader.Tally         `json:"kernel"`
	Stats                decide.FunctionStats `json:"stats"`
}
