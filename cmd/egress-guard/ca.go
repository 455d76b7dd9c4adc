package main

import (
	"errors"
	"fmt"
	"path/filepath"

	"github.com/spf13/cobra"

	"egress-guard/userspace/proxy/ca"
)

func newCACommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ca",
		Short:   "Manage the certificate authority for inspected HTTPS",
		Example: "  egress-guard ca init --ca-dir /etc/egress-guard/ca --host api.example.com",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(newCAInitCommand())
	return cmd
}

func newCAInitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "init --ca-dir DIR --host NAME...",
		Short: "Make a CA that is valid for the named hosts only",
		Long: `Make ca.crt, which functions must trust, and ca.key, which only the agent may read.

The CA is valid for ten years, for the given addresses, and for the given names and
the names below them. Hosts cannot be added later. Existing files are never overwritten.`,
		Example: `  egress-guard ca init --ca-dir /etc/egress-guard/ca --host api.example.com --host '*.fn.example.com'`,
	}
	dir := cmd.Flags().String("ca-dir", "", "directory to write ca.crt and ca.key to")
	hosts := cmd.Flags().StringSlice("host", nil, "a `name`, *.name, IP address or CIDR range that the CA may sign for; repeatable")
	cmd.RunE = func(cmd *cobra.Command, moreHosts []string) error {
		if *dir == "" || len(*hosts) == 0 {
			return errors.New("ca init needs --ca-dir and at least one --host")
		}
		if err := ca.Init(*dir, append(*hosts, moreHosts...)); err != nil {
			return err
		}
		_, err := fmt.Fprintf(cmd.OutOrStdout(), `Wrote %s: have functions trust it, for example with NODE_EXTRA_CA_CERTS.
Wrote %s: keep it from functions.
Run the agent with --ca-dir %s, and list the hosts under tls.inspect in a policy.
`, filepath.Join(*dir, ca.CertFile), filepath.Join(*dir, ca.KeyFile), *dir)
		return err
	}
	return cmd
}
