package main

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"egress-guard/userspace/admin"
	"egress-guard/userspace/cli/view"
)

func newBlockCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "block FUNCTION",
		Short: "Refuse all calls of a function, and cut its connections",
		Long: `Refuse all guarded calls of a function with 429, whatever its rules and its mode,
and cut its open guarded connections. New connections that are not HTTP, such as
those to a database, are reset too. Destinations under skip are left alone.
KEY/VALUE blocks one value of a rule's per, and cuts nothing.

A block outlives a restart, an upgrade and a crash of the agent. With --store on
the agents, it reaches every node within 2s.`,
		Example: "  sudo egress-guard block checkout\n  sudo egress-guard block checkout --for 15m",
		Args:    needArgs(cobra.ExactArgs(1), "give one function; 'egress-guard top' lists them"),

		ValidArgsFunction: completeFromStatus(functionNames),
	}
	stateDir := stateDirFlag(cmd)
	duration := cmd.Flags().Duration("for", 0, "end the block after this long (default: only unblock ends it)")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if cmd.Flags().Changed("for") && *duration <= 0 {
			return errors.New("--for must be positive, such as 15m; leave it out for a block with no end")
		}
		receipt, err := admin.Client{StateDir: *stateDir}.Block(cmd.Context(), admin.Order{Subject: args[0], For: *duration})
		if err != nil {
			return err
		}
		return view.Blocked(cmd.OutOrStdout(), receipt, time.Now())
	}
	return cmd
}

func newUnblockCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "unblock FUNCTION",
		Short: "End the block of a function",
		Long: `End the block of a function. Its budgets apply again, with what it had spent of
them; 'egress-guard reset' forgets that.`,
		Example: "  sudo egress-guard unblock checkout",
		Args:    needArgs(cobra.ExactArgs(1), "give one function; 'egress-guard status' lists the blocks"),

		ValidArgsFunction: completeFromStatus(blockedNames),
	}
	stateDir := stateDirFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		receipt, err := admin.Client{StateDir: *stateDir}.Unblock(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		return view.Unblocked(cmd.OutOrStdout(), args[0], receipt, time.Now())
	}
	return cmd
}
