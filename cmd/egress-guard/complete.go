package main

import (
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"egress-guard/userspace/admin"
	"egress-guard/userspace/cli/view"
)

// completeFromStatus offers a shell the names that the running agent knows.
func completeFromStatus(names func(*admin.Status) []string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
		if len(args) > 0 || setFromEnvironment(cmd.Flags()) != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		status, err := admin.Client{StateDir: cmd.Flag("state-dir").Value.String()}.Status(cmd.Context())
		if err != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return slices.DeleteFunc(names(status), func(name string) bool {
			return !strings.HasPrefix(name, typed) || name != view.Printable(name)
		}), cobra.ShellCompDirectiveNoFileComp
	}
}

func functionNames(status *admin.Status) (names []string) {
	for _, f := range view.WithValues(status.Functions) {
		names = append(names, f.Name)
	}
	return names
}

func blockedNames(status *admin.Status) (names []string) {
	for _, block := range status.Blocks {
		names = append(names, block.Function)
	}
	return names
}
