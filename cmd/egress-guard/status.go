package main

import (
	"time"

	"github.com/spf13/cobra"

	"egress-guard/userspace/admin"
	"egress-guard/userspace/cli/view"
)

func newStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show what the running agent guards",
		Long: `Show each function, whether it is really guarded, its counts, and its peaks. A peak
is the most requests that one window has seen, those over budget included: the
lowest limit that would have refused nothing. Lines that begin with ! name what
is broken or goes uncounted.`,
		Example: `  sudo egress-guard status
  sudo egress-guard status --json`,
		Args: cobra.NoArgs,
	}
	stateDir, asJSON := stateDirFlag(cmd), jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		status, err := admin.Client{StateDir: *stateDir}.Status(cmd.Context())
		if err != nil {
			return err
		}
		if *asJSON {
			return view.JSON(cmd.OutOrStdout(), status)
		}
		return view.Status(cmd.OutOrStdout(), status, time.Now())
	}
	return cmd
}

func jsonFlag(cmd *cobra.Command) *bool { return cmd.Flags().Bool("json", false, "print JSON") }
