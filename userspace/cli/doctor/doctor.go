// Package doctor tells whether the agent could run on this host.
//
// It changes nothing. Where only trying can tell, it tries on things that die
// with it: programs that are never attached, a network namespace of its own.
package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"egress-guard/loader"
	"egress-guard/userspace/agent"
	"egress-guard/userspace/linux/cgroups"
)

// Options are the flags of run that bear on whether it can work.
type Options struct {
	StateDir, CgroupRoot, BPFFS string
	Mark                        uint32
	// InPod says that the caller's network namespace is not the node's.
	InPod bool
}

// Result is how a check came out.
type Result string

// The results. Only Fail means that the agent could not work.
const (
	OK      Result = "ok"
	Warn    Result = "warn"
	Fail    Result = "fail"
	Skipped Result = "skipped"
)

// A Finding is the outcome of one check.
type Finding struct {
	Check  string `json:"check"`
	Result Result `json:"result"`
	Detail string `json:"detail"`
	Fix    string `json:"mend,omitempty"` // scripts know it by this name
}

func ok(format string, args ...any) Finding {
	return Finding{Result: OK, Detail: fmt.Sprintf(format, args...)}
}

// failed takes an error that names its fix after a semicolon, as ours do.
func failed(err error) Finding {
	detail, fix, _ := strings.Cut(err.Error(), "; ")
	return Finding{Result: Fail, Detail: detail, Fix: fix}
}

// Examine runs every check.
func Examine(options Options) []Finding {
	privileges := agent.CheckPrivileges()
	var namespaces []namespace
	var namespacesErr error
	if privileges == nil {
		namespaces, namespacesErr = findNamespaces(options)
	}
	defer func() {
		for _, n := range namespaces {
			_ = n.ns.Close()
		}
	}()
	inNamespaces := func(check func([]namespace) Finding) func(Options) Finding {
		if namespacesErr != nil {
			return func(Options) Finding { return Finding{Result: Skipped, Detail: "needs the node's namespace"} }
		}
		return func(Options) Finding { return check(namespaces) }
	}

	var findings []Finding
	for _, check := range []struct {
		name       string
		privileged bool
		run        func(Options) Finding
	}{
		{"privileges", false, func(Options) Finding {
			if privileges != nil {
				return failed(privileges)
			}
			return ok("all the capabilities needed")
		}},
		{"kernel", false, checkRelease},
		{"eBPF", true, checkBPF},
		{"cgroup v2", false, checkCgroups},
		{"cgroup hooks", true, checkCgroupHooks},
		{"state directory", true, checkStateDir},
		{"bpffs", true, checkBPFFS},
		{"nftables", true, checkNftables},
		{"packet sockets", true, checkInjection},
		{"socket diagnostics", true, checkDiagnostics},
		{"namespaces", true, func(Options) Finding { return describeNamespaces(namespaces, namespacesErr) }},
		{"interfaces", true, inNamespaces(checkInterfaces)},
		{"service mesh", true, inNamespaces(checkMeshes)},
		{"mark", true, inNamespaces(func(namespaces []namespace) Finding { return checkMark(options.Mark, namespaces) })},
	} {
		finding := Finding{Result: Skipped, Detail: "needs privileges"}
		if privileges == nil || !check.privileged {
			finding = check.run(options)
		}
		finding.Check = check.name
		findings = append(findings, finding)
	}
	return findings
}

func checkCgroups(options Options) Finding {
	root, err := cgroups.Root(options.CgroupRoot)
	if err != nil {
		return failed(err)
	}
	return ok("policies' paths start at %s", root)
}

func checkStateDir(options Options) Finding {
	// The agent makes the directory, so its nearest ancestor is what counts.
	dir := options.StateDir
	info, err := os.Stat(dir)
	for errors.Is(err, fs.ErrNotExist) && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
		info, err = os.Stat(dir)
	}
	if err == nil && !info.IsDir() {
		err = unix.ENOTDIR
	} else if err == nil {
		err = unix.Access(dir, unix.W_OK)
	}
	if err != nil {
		return failed(fmt.Errorf("cannot write to %s: %w; name a writable directory with --state-dir", dir, err))
	}
	return ok("%s", options.StateDir)
}

func checkBPFFS(options Options) Finding {
	if options.BPFFS != "" {
		if err := loader.CheckBPFFS(options.BPFFS); err != nil {
			return failed(err)
		}
		return ok("mounted at %s", options.BPFFS)
	}
	// This is the first half of a mount, and shows nowhere.
	fd, err := unix.Fsopen("bpf", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return failed(fmt.Errorf("cannot mount a bpffs: %w; name a mounted one with --bpffs", err))
	}
	defer unix.Close(fd)
	return ok("can be mounted in the state directory")
}
