package agent

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/userspace/limiter/store"
)

// Config holds the flags of 'run'.
type Config struct {
	Version string
	Logger  *slog.Logger
	// LinesDropped returns how many of the Logger's lines were never written.
	LinesDropped func() uint64

	PolicyDir  string
	KeepGoing  bool
	StateDir   string
	BPFFS      string
	MountBPFFS bool
	CgroupRoot string
	Mark       uint32

	MetricsAddr string
	// MetricsAddrSet says that the user chose MetricsAddr. If not, a
	// predecessor's choice stands.
	MetricsAddrSet bool

	CleanupInterval time.Duration
	MaxTraces       int
	MaxConnections  int
	KeepAlive       time.Duration
	StallTimeout    time.Duration
	DrainTimeout    time.Duration
	Linger          bool

	CADir, UpstreamCA string
	Store             store.Options

	NodeName, Kubeconfig, DaemonSet, StartupTaint string
}

func (c *Config) validate() error {
	switch {
	case c.PolicyDir == "":
		return errors.New("--policy-dir is required: the directory with one policy file per function")
	case c.StateDir == "":
		return errors.New("--state-dir must name a directory")
	case sameFile(c.StateDir, c.PolicyDir):
		return fmt.Errorf("--state-dir is the policy directory, where its %s would pass for a policy; give it one of its own", policiesFile)
	case c.MountBPFFS && c.BPFFS == "":
		return errors.New("--mount-bpffs needs --bpffs: the directory to mount it on")
	case c.StartupTaint != "" && c.NodeName == "":
		return errors.New("--startup-taint needs --node-name")
	case strings.ContainsAny(c.StartupTaint, "=:"):
		return errors.New("--startup-taint takes only the taint's key, without its value or effect")
	case c.CleanupInterval <= 0:
		return errors.New("--rate-limit-table-cleanup-interval must be greater than 0; the default is 60 seconds")
	case c.MaxTraces < 1 || c.MaxTraces > 1<<30:
		return fmt.Errorf("--max-traces must be between 1 and %d", 1<<30)
	case c.MaxConnections < 1:
		return errors.New("--max-connections must be at least 1")
	case c.KeepAlive < time.Second || c.KeepAlive > 9*time.Hour:
		return errors.New("--tcp-keepalive must be between 1s and 9h")
	case c.StallTimeout < time.Second || c.StallTimeout > time.Hour:
		return errors.New("--stall-timeout must be between 1s and 1h")
	case c.DrainTimeout < 0:
		return errors.New("--drain-timeout must not be negative")
	}
	return nil
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// CheckPrivileges says which capabilities the process lacks to run an agent.
func CheckPrivileges() error {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return fmt.Errorf("read the capabilities: %w", err)
	}
	var missing []string
	for _, needed := range []struct {
		bit  int
		name string
	}{
		{unix.CAP_SYS_ADMIN, "CAP_SYS_ADMIN"},               // eBPF, bpffs, entering namespaces
		{unix.CAP_NET_ADMIN, "CAP_NET_ADMIN"},               // TC, nftables, TCP_REPAIR
		{unix.CAP_NET_RAW, "CAP_NET_RAW"},                   // sending held packets on
		{unix.CAP_NET_BIND_SERVICE, "CAP_NET_BIND_SERVICE"}, // the low ports of relayed connections
		{unix.CAP_SYS_PTRACE, "CAP_SYS_PTRACE"},             // /proc/PID/ns/net of other users
		{unix.CAP_DAC_READ_SEARCH, "CAP_DAC_READ_SEARCH"},   // a cgroup by its id
	} {
		if sets[0].Effective&(1<<needed.bit) == 0 {
			missing = append(missing, needed.name)
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("missing privileges: %s; run as root (sudo), or in a privileged container", strings.Join(missing, ", "))
	}
	return nil
}
