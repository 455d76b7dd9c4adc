package main

import (
	"github.com/spf13/cobra"

	"egress-guard/userspace/cli/sandbox"
)

func newJanitorCommand() *cobra.Command {
	return &cobra.Command{
		Use:    sandbox.JanitorCommand + " CGROUP DIR",
		Short:  "Remove the sandbox of the demo or of a test, once standard input ends",
		Hidden: true,
		Args:   cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			return sandbox.Janitor(cmd.InOrStdin(), sandbox.Cgroup(args[0]), args[1])
		},
	}
}
