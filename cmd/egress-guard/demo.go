package main

import (
	"github.com/spf13/cobra"

	"egress-guard/userspace/cli/demo"
)

func newDemoCommand() *cobra.Command {
	var opts demo.Options
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Show a real call loop being stopped",
		Long: `Start two processes that call each other without end, first unguarded and then under
the agent, in plain HTTP and through an HTTPS gateway. All of it runs in network
namespaces and cgroups of its own, which are removed afterwards, on Ctrl-C too.
It needs root.`,
		Example: "  sudo egress-guard demo\n  sudo egress-guard demo --budget 5",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			opts.Out = cmd.OutOrStdout()
			return demo.Run(cmd.Context(), opts)
		},
	}
	cmd.Flags().IntVar(&opts.Budget, "budget", 20, "calls allowed per trace")
	cmd.AddCommand(&cobra.Command{
		Use:    "function NAME PEER ADDRESS GATEWAY ROOTS",
		Short:  "Play one of the demo's functions",
		Hidden: true,
		Args:   cobra.ExactArgs(5),
		RunE: func(cmd *cobra.Command, args []string) error {
			return demo.Function(cmd.Context(), demo.Role{
				Name: args[0], Peer: args[1], PeerAddr: args[2], GatewayAddr: args[3], Roots: args[4],
			})
		},
	})
	return cmd
}
