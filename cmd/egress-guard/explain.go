package main

import (
	"errors"
	"fmt"
	"net/url"

	"github.com/spf13/cobra"

	"egress-guard/policy"
	"egress-guard/userspace/cli/view"
)

func newExplainCommand() *cobra.Command {
	var dir, function string
	cmd := &cobra.Command{
		Use:   "explain --policy-dir DIR --function KEY URL",
		Short: "Show which rule and budget a request would meet",
		Long: `Explain reads the policies, and shows what would become of one request. It sends
nothing, and needs no agent.

KEY is a policy's key. For a policy without one, give the cgroup's path, or
namespace/name for pods.`,
		Example: "  egress-guard explain --policy-dir examples --function checkout http://gateway.example.com/pay",
		Args:    needArgs(cobra.ExactArgs(1), "give one URL"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if dir == "" || function == "" {
				return errors.New("give both --policy-dir and --function; see 'egress-guard explain --help'")
			}
			target, err := url.Parse(args[0])
			if err != nil || target.Host == "" || target.Scheme != "http" && target.Scheme != "https" {
				return fmt.Errorf("%q is not an HTTP URL; write one such as http://billing/pay", args[0])
			}
			set, err := policy.NewDir(dir, nil).Load()
			if err != nil {
				return err
			}
			if len(set.Errors) > 0 {
				return errors.New(view.Printable(set.Errors[0].Error()))
			}
			policies := set.Naming(function)
			if len(policies) == 0 {
				return fmt.Errorf("no policy in %s has the function %q; 'egress-guard check %s' lists the keys", dir, function, dir)
			}
			return view.Explain(cmd.OutOrStdout(), function, policies, target)
		},
	}
	cmd.Flags().StringVar(&dir, "policy-dir", "", "directory of policy files")
	cmd.Flags().StringVar(&function, "function", "", "the function that makes the request")
	return cmd
}
