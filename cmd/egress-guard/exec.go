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
	"egress-guard/userspace/linux/cgroups"
)

func newExecCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "exec KEY -- COMMAND [ARG...]",
		Short: "Run a command as a function",
		Long: `Run a command inside the cgroup of a function that the running agent knows, so
that its calls are charged to that function. A cgroup that the policy names in
full is made if it does not exist. The command keeps this shell's network.`,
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
		cgroup, err := cgroupOf(status, args[0])
		if err != nil {
			return err
		}
		program, err := exec.LookPath(args[1])
		if err != nil {
			return err
		}
		if err := cgroups.Join(filepath.Join(status.CgroupRoot, cgroup)); err != nil {
			return fmt.Errorf("join cgroup %q: %w", cgroup, err)
		}
		return fmt.Errorf("run %s: %w", program, syscall.Exec(program, args[1:], os.Environ()))
	}
	return cmd
}

func cgroupOf(status *admin.Status, key string) (string, error) {
	i := slices.IndexFunc(status.Functions, func(f admin.Function) bool { return f.Name == key })
	if i < 0 {
		return "", fmt.Errorf("the agent knows no function %q; 'egress-guard status' lists them", key)
	}
	f := status.Functions[i]
	if len(f.Cgroups) > 0 {
		return f.Cgroups[0], nil
	}
	for _, pattern := range f.Selects {
		if !strings.ContainsAny(pattern, "*?[") {
			return pattern, nil
		}
	}
	return "", fmt.Errorf("function %q has no cgroup yet; make one that %s selects", key, f.Policy)
}
