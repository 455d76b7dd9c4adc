package main

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"egress-guard/loader"
	"egress-guard/userspace/agent"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/limiter/store"
	"egress-guard/userspace/logs"
)

func newRunCommand() *cobra.Command {
	config := agent.Config{
		Version:         version,
		CleanupInterval: time.Minute,
		KeepAlive:       15 * time.Second,
		StallTimeout:    2 * time.Second,
		DrainTimeout:    30 * time.Second,
	}
	cmd := &cobra.Command{
		Use:   "run --policy-dir DIR",
		Short: "Run the agent",
		Long: `Run the agent: hold each request of the cgroups that the policies select,
charge it, and release or refuse it.

Policies are reloaded when their files change. A second run on the same state
directory takes over from the first, counts included. SIGTERM drains and exits.`,
		Example: "  sudo egress-guard run --policy-dir /etc/egress-guard/policies",
		Args:    cobra.NoArgs,
	}
	stateDir := stateDirFlag(cmd)
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&config.PolicyDir, "policy-dir", "", "directory with one policy file per function (required)")
	flags.BoolVar(&config.KeepGoing, "keep-going", false, "start despite broken policy files, as a reload would")
	flags.StringVar(&config.MetricsAddr, "metrics-addr", "127.0.0.1:9464", "address of /metrics, /healthz and /readyz")
	flags.Var((*seconds)(&config.CleanupInterval), "rate-limit-table-cleanup-interval", "how often expired counts are removed")
	flags.IntVar(&config.MaxTraces, "max-traces", limiter.DefaultMaxTraces, "most traces counted at a time, at about 100 bytes each")
	flags.IntVar(&config.MaxConnections, "max-connections", 16384, "most open connections of one function")
	flags.Var((*seconds)(&config.KeepAlive), "tcp-keepalive", "idle time before, and between, the 9 probes for a relayed connection's vanished peer")
	flags.Var((*seconds)(&config.StallTimeout), "stall-timeout", "how long requests wait for an agent that makes no progress, before onAgentDown applies")
	flags.Var((*seconds)(&config.DrainTimeout), "drain-timeout", "how long relayed connections may take to finish when the agent stops")
	flags.BoolVar(&config.Linger, "linger", false, "once taken over, wait for SIGTERM instead of exiting, so that nothing restarts it")

	flags.StringVar(&config.CgroupRoot, "cgroup-root", "", "the cgroup v2 directory that policies' paths start from (default: the host's root)")
	flags.StringVar(&config.BPFFS, "bpffs", "", "a mounted bpffs for the pins (default: one of its own in the state directory)")
	flags.BoolVar(&config.MountBPFFS, "mount-bpffs", false, "mount a bpffs on the directory of --bpffs if none is there, and leave it mounted")
	flags.Uint32Var(&config.Mark, "mark", loader.DefaultMark, "the mark bit that keeps the agent's own packets out of connection tracking")
	flags.Lookup("mark").DefValue = fmt.Sprintf("%#x", loader.DefaultMark)

	flags.StringVar(&config.CADir, "ca-dir", "", "directory with ca.crt and ca.key, for tls.inspect")
	flags.StringVar(&config.UpstreamCA, "upstream-ca", "", "PEM file of roots to trust for inspected hosts, beside the system's")

	flags.StringVar(&config.Store.URL, "store", "", "redis:// or rediss:// URL of a Valkey or Redis to share the counts through")
	flags.StringVar(&config.Store.PasswordFile, "store-password-file", "", "file with the store's password (or set EGRESS_GUARD_STORE_PASSWORD)")
	flags.StringVar(&config.Store.CAFile, "store-ca", "", "PEM file of roots to trust for the store")
	flags.StringVar(&config.Store.Prefix, "store-prefix", store.DefaultPrefix, "start of every key in the store")
	flags.DurationVar(&config.Store.Timeout, "store-timeout", store.DefaultTimeout, "longest that a request waits for the store")

	flags.StringVar(&config.NodeName, "node-name", "", "this Kubernetes node, for policies that select pods")
	flags.StringVar(&config.Kubeconfig, "kubeconfig", "", "kubeconfig file (default: the pod's service account)")
	flags.StringVar(&config.DaemonSet, "daemon-set", "", "NAMESPACE/NAME of the DaemonSet that runs this agent")
	flags.StringVar(&config.StartupTaint, "startup-taint", "", "key of a taint to take off this node once the agent is ready")

	logFormat := flags.String("log-format", "text", "text or json")
	logLevel := flags.String("log-level", "info", "debug, info, warn or error")

	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		log := logs.NewQueue(cmd.ErrOrStderr())
		defer log.Flush()
		config.LinesDropped = log.Dropped
		if config.Logger, err = logs.NewLogger(log, *logFormat, *logLevel); err != nil {
			return err
		}
		config.StateDir = *stateDir
		config.MetricsAddrSet = flags.Changed("metrics-addr")
		config.Store.Password = os.Getenv("EGRESS_GUARD_STORE_PASSWORD") // no flag: ps would show it
		// Either would end the agent as a crash does. Policies reload unasked,
		// and the reader of its log may go first, as tee does on Ctrl-C.
		signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)
		return agent.Run(cmd.Context(), config)
	}
	return cmd
}

// seconds is a duration whose unit may be left out, as edge-runtime's flag has it.
type seconds time.Duration

func (s *seconds) Type() string { return "seconds" }

func (s *seconds) String() string {
	return strconv.FormatFloat(time.Duration(*s).Seconds(), 'f', -1, 64)
}

func (s *seconds) Set(text string) error {
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "s"
	}
	d, err := time.ParseDuration(text)
	if err != nil {
		return errors.New("write seconds, such as 60, or a duration, such as 500ms or 5m")
	}
	*s = seconds(d)
	return nil
}
