package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"egress-guard/policy"
)

func newInitCommand() *cobra.Command {
	var starter policy.Starter
	var labels []string
	cmd := &cobra.Command{
		Use:   "init (--cgroup PATH | --namespace NAME | --label NAME=VALUE)... --host HOST...",
		Short: "Write a starter policy",
		Long: `Init prints a short, commented policy for the given cgroups or pods. It counts only
calls to the hosts through which the functions call each other, such as their gateway,
and leaves third parties alone.

Without --key, each cgroup or workload that it selects is a function of its own.`,
		Example: `  egress-guard init --cgroup '/functions/*' --host gateway.example.com > functions.yaml
  egress-guard init --namespace shop --label tier=function --host '*.shop.svc.cluster.local' --observe`,
		Args: needArgs(cobra.NoArgs, "init takes only flags, and prints the policy: add '> FILE' to save it"),
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			switch cgroups, pods := len(starter.Cgroups) > 0, starter.Namespace != "" || len(labels) > 0; {
			case cgroups && pods:
				return errors.New("a policy selects cgroups or pods, not both; run init once for each")
			case !cgroups && !pods:
				return errors.New("say what to guard: --cgroup PATH, or for pods --namespace or --label; see 'egress-guard init --help'")
			case len(starter.Hosts) == 0:
				return errors.New("give --host, the host through which the functions call each other, such as their gateway")
			}
			if starter.Labels, err = parseLabels(labels); err != nil {
				return err
			}
			text, err := starter.Text()
			if err != nil {
				return err
			}
			_, err = fmt.Fprint(cmd.OutOrStdout(), text)
			return err
		},
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&starter.Cgroups, "cgroup", nil, "a `path` or glob under the cgroup v2 root; may be repeated")
	flags.StringVar(&starter.Namespace, "namespace", "", "select the pods of this namespace, a name or a glob")
	flags.StringSliceVar(&labels, "label", nil, "select the pods that have this `name=value`; may be repeated")
	flags.StringSliceVar(&starter.Hosts, "host", nil, "a `host` through which the functions call each other: a name, *.name or an address, with or without a port; may be repeated")
	flags.StringVar(&starter.Key, "key", "", "make all that is selected one function, of this name")
	flags.BoolVar(&starter.Observe, "observe", false, "report what would be refused, and refuse nothing")
	return cmd
}

func parseLabels(pairs []string) (map[string]string, error) {
	labels := map[string]string{}
	for _, pair := range pairs {
		name, value, ok := strings.Cut(pair, "=")
		if !ok {
			return nil, fmt.Errorf("--label is %q; write NAME=VALUE, such as tier=function", pair)
		}
		if earlier, twice := labels[name]; twice && earlier != value {
			return nil, fmt.Errorf("--label gives %q two values, and a pod has only one; run init once for each", name)
		}
		labels[name] = value
	}
	return labels, nil
}
