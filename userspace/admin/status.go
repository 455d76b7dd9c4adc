package admin

import "time"

// Status is the agent as it stands. Its JSON is what 'status --json' prints.
type Status struct {
	Version string    `json:"version"`
	PID     int       `json:"pid"`
	Started time.Time `json:"started"`
	Ready   bool      `json:"ready"`
	// NotReady says why, if it is not.
	NotReady string `json:"notReady,omitempty"`

	CgroupRoot   string        `json:"cgroupRoot"`
	PolicyDir    string        `json:"policyDir"`
	MetricsAddr  string        `json:"metricsAddr"`
	PolicyErrors []PolicyError `json:"policyErrors"`
	// Warnings are about no one function: a tie, a pod that is not known.
	Warnings []string `json:"warnings,omitempty"`

	// CACert is the certificate, in PEM, that functions must trust to call inspected hosts.
	CACert string `json:"caCert,omitempty"`

	TableEntries  int    `json:"tableEntries"`
	TableCapacity int    `json:"tableCapacity"`
	Store         *Store `json:"store,omitempty"`

	Functions []Function `json:"functions"`
	// Blocks has all that hold, those of functions on other nodes included.
	Blocks []Block `json:"blocks,omitempty"`
}

// Function is one function, and whether it is really guarded.
type Function struct {
	Name    string `json:"name"`
	Policy  string `json:"policy"` // the file
	Observe bool   `json:"observe"`
	// Blocked says that one of Status.Blocks is of the whole function.
	Blocked bool `json:"blocked,omitempty"`
	// Inspects has the hosts of its tls.inspect.
	Inspects []string `json:"inspects,omitempty"`

	// Guarded says that its requests are held and charged. If they are not, Reason
	// says why; Waiting, that it only has no cgroup yet.
	Guarded bool   `json:"guarded"`
	Waiting bool   `json:"waiting"`
	Reason  string `json:"reason,omitempty"`
	// TracesFallback says why "traces: received" acts as "any" for now.
	TracesFallback string `json:"tracesFallback,omitempty"`
	// EndsTLS says that requests have lately reached it over TLS, which cannot be read.
	EndsTLS bool `json:"endsTLS,omitempty"`
	// InheritsListener says that it has no arrivals, because its listening socket was opened in another cgroup.
	InheritsListener bool `json:"inheritsListener,omitempty"`

	// Selects has the policy's paths and globs, and Cgroups what they matched.
	Selects    []string    `json:"selects,omitempty"`
	Cgroups    []string    `json:"cgroups"`
	Pods       []string    `json:"pods,omitempty"`
	Namespaces []Namespace `json:"namespaces"`

	OpenConnections int `json:"openConnections"`
	// UnguardedConnections are open, and older than the policy or the agent.
	UnguardedConnections int   `json:"unguardedConnections"`
	Kernel               Tally `json:"kernel"`
	Stats                Stats `json:"stats"`
}

// A PolicyError is a fault in a policy file.
type PolicyError struct {
	File    string `json:"file"`
	Line    int    `json:"line,omitempty"` // 0 for the file as a whole
	Message string `json:"message"`
}

// Store says whether counts are being shared. It never holds the password.
type Store struct {
	Address string `json:"address"`
	Up      bool   `json:"up"`
	// Mode is standalone, sentinel or cluster, once the server has been reached.
	Mode string `json:"mode,omitempty"`
	// Error is why the server is away.
	Error string `json:"error,omitempty"`
	// Since is when Up last changed.
	Since time.Time `json:"since"`
}

// Namespace is a network namespace in which a function has a process.
type Namespace struct {
	Inode uint64 `json:"inode"`
	// Interfaces are those with the TC program, such as "eth0 (tcx)".
	Interfaces []string `json:"interfaces"`
	Error      string   `json:"error,omitempty"`
}

// Tally counts what the kernel did with a function's traffic that no agent saw.
type Tally struct {
	Direct      uint64 `json:"direct"`      // connections made while no agent ran
	Denied      uint64 `json:"denied"`      // refused under onAgentDown: deny
	Unguardable uint64 `json:"unguardable"` // connections that could not be guarded
	QUICRefused uint64 `json:"quicRefused"` // datagrams to port 443
	RingFull    uint64 `json:"ringFull"`    // segments left to their retransmission
}

// Stats counts what this agent did with a function's requests.
type Stats struct {
	Function    string `json:"function"`
	Allowed     uint64 `json:"allowed"`
	Refused     uint64 `json:"refused"`
	WouldRefuse uint64 `json:"wouldRefuse"`
	Unmatched   uint64 `json:"unmatched"`
	// MadeUp counts the requests whose trace never reached the function.
	MadeUp uint64 `json:"madeUp,omitempty"`
	// Connections are counted by protocol, and Limits by the limit that was hit.
	Connections map[string]uint64 `json:"connections,omitempty"`
	Limits      map[string]uint64 `json:"limits,omitempty"`
	// Budgets has the budgets that some request was held against.
	Budgets []Budget `json:"budgets,omitempty"`
	// Unread has the hosts that it sends to over TLS that is not inspected.
	Unread []UnreadHost `json:"unreadHosts,omitempty"`
	// Paths has what it has lately called with global or total half spent or more.
	Paths []Path `json:"paths,omitempty"`
	// Values has the values of "per" that have been refused most, or are busiest.
	Values []Value `json:"values,omitempty"`
	// Untraced says why its calls have lately counted as untraced, if that is known.
	Untraced Untraced `json:"untraced,omitzero"`
}

// A Value counts the requests of one of the parts into which "per" splits a function.
type Value struct {
	Function    string   `json:"function"` // key/value
	Allowed     uint64   `json:"allowed"`
	Refused     uint64   `json:"refused"`
	WouldRefuse uint64   `json:"wouldRefuse"`
	Budgets     []Budget `json:"budgets,omitempty"`
}

// Untraced has the causes of a function's untraced calls that an operator can fix.
type Untraced struct {
	// Header is a tracing header that they carry, and that traceHeaders does not list.
	Header string `json:"header,omitempty"`
	// DropsTraces says that the function receives traces, and passes none on.
	DropsTraces bool `json:"dropsTraces,omitempty"`
}

// An UnreadHost is a server name or an address, with its port unless that is 443.
type UnreadHost struct {
	Host      string `json:"host"`
	SentBytes int64  `json:"sentBytes"`
}

// A Path is the calls of a function to one URL, which is plain ASCII and has no query.
type Path struct {
	URL        string `json:"url"`
	Requests   int64  `json:"requests"`
	OverBudget int64  `json:"overBudget"`
}

// Budget is a function's use of one kind of budget, over all its rules.
type Budget struct {
	Budget string `json:"budget"`
	// Peak is the most requests that one window has seen, those over budget included.
	Peak int64 `json:"peak"`
	// Latest is the same count for the window of the last request, and Limit
	// the limit of that request's rule: -1 if unlimited.
	Latest int64 `json:"latest"`
	Limit  int64 `json:"limit"`
	// Refusals counts the requests that it refused, or would have.
	Refusals uint64 `json:"refusals"`
}
