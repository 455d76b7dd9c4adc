package main

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"egress-guard/loader"
	"egress-guard/userspace/cli/doctor"
	"egress-guard/userspace/cli/view"
)

func newDoctorCommand() *cobra.Command {
	var options doctor.Options
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check that this host can run the agent",
		Long: `Check the kernel, privileges, cgroup v2, bpffs and nftables, and name the other
programs that the agent meets on the node and in its functions' namespaces. Give it
the flags that you give to run. It changes nothing, and exits 1 only if run could not work.`,
		Example: "  sudo egress-guard doctor",
		Args:    cobra.NoArgs,
	}
	stateDir, asJSON := stateDirFlag(cmd), jsonFlag(cmd)
	flags := cmd.Flags()
	flags.StringVar(&options.CgroupRoot, "cgroup-root", "", "as for run")
	flags.StringVar(&options.BPFFS, "bpffs", "", "as for run")
	flags.Uint32Var(&options.Mark, "mark", loader.DefaultMark, "as for run")
	flags.Lookup("mark").DefValue = fmt.Sprintf("%#x", loader.DefaultMark)
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		options.StateDir, options.InPod = *stateDir, os.Getenv("KUBERNETES_SERVICE_HOST") != ""
		findings := doctor.Examine(options)
		if *asJSON {
			err = view.JSON(cmd.OutOrStdout(), findings)
		} else {
			err = view.Findings(cmd.OutOrStdout(), findings)
		}
		if slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Result == doctor.Fail }) {
			return errors.New("the agent cannot run until what failed is fixed")
		}
		return err
	}
	return cmd
}
