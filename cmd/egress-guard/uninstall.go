package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"egress-guard/userspace/agent"
)

func newUninstallCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Remove all that agents have left on this host",
		Long: `Remove the programs, filters, rules, routes and nftables tables that a crashed
agent left, in every network namespace, and end "onAgentDown: deny". Stop the
agent first. Policies, the CA and the binary stay.`,
		Example: "  sudo egress-guard uninstall",
		Args:    cobra.NoArgs,
	}
	stateDir := stateDirFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := agent.Uninstall(*stateDir); err != nil {
			return err
		}
		_, err := fmt.Fprintf(cmd.OutOrStdout(), "Nothing is left of the agent on %s.\n", *stateDir)
		return err
	}
	return cmd
}
