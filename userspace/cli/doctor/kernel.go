package doctor

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/features"
	"golang.org/x/sys/unix"

	"egress-guard/loader"
	"egress-guard/userspace/linux/inject"
	"egress-guard/userspace/linux/netns"
	"egress-guard/userspace/linux/sockets"
)

// checkRelease only reports. Distributions backport, so the other checks try each feature.
func checkRelease(Options) Finding {
	var name unix.Utsname
	if err := unix.Uname(&name); err != nil {
		return failed(err)
	}
	return ok("Linux %s", unix.ByteSliceToString(name.Release[:]))
}

func checkBPF(Options) Finding {
	for _, needed := range []struct {
		program ebpf.ProgramType
		config  string
	}{
		{ebpf.SchedCLS, "CONFIG_BPF_SYSCALL"},
		{ebpf.CGroupSKB, "CONFIG_CGROUP_BPF"},
	} {
		if err := features.HaveProgramType(needed.program); err != nil {
			return failed(fmt.Errorf("%w; use a kernel with %s, and let no seccomp or security policy forbid bpf()", err, needed.config))
		}
	}
	if err := loader.Probe(); err != nil {
		return failed(fmt.Errorf("the programs do not load: %w; use %s", err, loader.KernelNeeded))
	}
	return ok("the kernel accepts the programs")
}

// inScratchNamespace runs try where it can harm nothing.
func inScratchNamespace(try func() error) error {
	ns, err := netns.New()
	if err != nil {
		return err
	}
	return errors.Join(ns.Do(try), ns.Close())
}

func checkNftables(Options) Finding {
	if err := inScratchNamespace(loader.ProbeNotrack); err != nil {
		return failed(fmt.Errorf("%w; load the modules: modprobe -a nf_tables nft_ct", err))
	}
	return ok("notrack rules work")
}

func checkInjection(options Options) Finding {
	err := inScratchNamespace(func() error {
		sockets, err := inject.Open(options.Mark)
		if err == nil {
			sockets.Close()
		}
		return err
	})
	if err != nil {
		return failed(fmt.Errorf("%w; load the module: modprobe af_packet", err))
	}
	return ok("held packets can be sent on")
}

func checkDiagnostics(Options) Finding {
	if _, err := sockets.TCP(sockets.Listening); err != nil {
		return Finding{
			Result: Warn,
			Detail: fmt.Sprintf("%v, so status, trace and traces: received know less", err),
			Fix:    "load the module: modprobe tcp_diag",
		}
	}
	return ok("sockets can be listed")
}
