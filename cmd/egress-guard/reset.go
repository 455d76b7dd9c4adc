package main

import (
	"github.com/spf13/cobra"

	"egress-guard/userspace/admin"
	"egress-guard/userspace/cli/view"
)

func newResetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reset FUNCTION|TRACE-ID",
		Short: "Forget what a function or a trace has spent",
		Long: `Forget the global and total counts of a function, or the local and lifetime counts
of a trace, so that its next call passes. This does not end a block. With --store
on the agents, it reaches every node within 2s.`,
		Example: "  sudo egress-guard reset checkout\n  sudo egress-guard reset 4bf92f3577b34da6a3ce929d0e0e4736",
		Args:    needArgs(cobra.ExactArgs(1), "give one function or trace id"),

		ValidArgsFunction: completeFromStatus(functionNames),
	}
	stateDir := stateDirFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		receipt, err := admin.Client{StateDir: *stateDir}.Reset(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		return view.Reset(cmd.OutOrStdout(), args[0], receipt)
	}
	return cmd
}
