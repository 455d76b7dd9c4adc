package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"egress-guard/userspace/admin"
	"egress-guard/userspace/agent"
	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/proxy/ca"
)

func newExecCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "exec KEY -- COMMAND [ARG...]",
		Short: "Run a command as a function",
		Long: `Run a command inside the cgroup of a function that the running agent knows, so
that its calls are charged to that function. A cgroup that the policy names in
full is made if it does not exist. The command keeps this shell's network.
If the function inspects hosts, the command is given the settings that make Node,
Deno, Bun, Python, Go and curl trust the agent's CA.`,
		Example: "  sudo egress-guard exec checkout -- curl -i http://localhost:8080/",
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) < 2 || cmd.ArgsLenAtDash() > 1 {
				return errors.New("name a function and a command: egress-guard exec KEY -- COMMAND")
			}
			return nil
		},
	}
	stateDir := stateDirFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		status, err := admin.Client{StateDir: *stateDir}.Status(cmd.Context())
		if err != nil {
			return err
		}
		function, found := functionNamed(status, args[0])
		if !found {
			return fmt.Errorf("the agent knows no function %q; 'egress-guard status' lists them", args[0])
		}
		cgroup, err := cgroupOf(function)
		if err != nil {
			return err
		}
		program, err := exec.LookPath(args[1])
		if err != nil {
			return err
		}
		environ, err := environOf(function, status.CACert, *stateDir)
		if err != nil {
			return fmt.Errorf("write the certificates to trust: %w", err)
		}
		if err := cgroups.Join(filepath.Join(status.CgroupRoot, cgroup)); err != nil {
			return fmt.Errorf("join cgroup %q: %w", cgroup, err)
		}
		return fmt.Errorf("run %s: %w", program, syscall.Exec(program, args[1:], environ))
	}
	return cmd
}

func functionNamed(status *admin.Status, key string) (admin.Function, bool) {
	i := slices.IndexFunc(status.Functions, func(f admin.Function) bool { return f.Name == key })
	if i < 0 {
		return admin.Function{}, false
	}
	return status.Functions[i], true
}

func environOf(f admin.Function, caCert, stateDir string) ([]string, error) {
	if len(f.Inspects) == 0 {
		return os.Environ(), nil
	}
	dir, err := filepath.Abs(filepath.Join(stateDir, agent.TrustDir))
	if err != nil {
		return nil, err
	}
	return ca.Trust(os.Environ(), caCert, dir)
}

func cgroupOf(f admin.Function) (string, error) {
	if len(f.Cgroups) > 0 {
		return f.Cgroups[0], nil
	}
	for _, pattern := range f.Selects {
		if !strings.ContainsAny(pattern, "*?[") {
			return pattern, nil
		}
	}
	return "", fmt.Errorf("function %q has no cgroup yet; make one that %s selects", f.Name, f.Policy)
}
