package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "egress-guard",
		Short: "Stop runaway call loops between serverless functions",
		Long: `egress-guard charges each outbound HTTP request of a function to a budget for its
W3C trace, and answers 429 once that budget is spent.

Each flag can also be set in the environment: --state-dir is EGRESS_GUARD_STATE_DIR.`,
		Example: `  sudo egress-guard demo
  sudo egress-guard run --policy-dir /etc/egress-guard/policies`,
		SilenceUsage:  true,
		SilenceErrors: true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			return setFromEnvironment(cmd.Flags())
		},
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see '%s --help'", err, cmd.CommandPath())
	})
	root.AddCommand(
		newBlockCommand(),
		newCACommand(),
		newCheckCommand(),
		newDemoCommand(),
		newDoctorCommand(),
		newExecCommand(),
		newExplainCommand(),
		newInitCommand(),
		newJanitorCommand(),
		newResetCommand(),
		newRunCommand(),
		newStatusCommand(),
		newTopCommand(),
		newTraceCommand(),
		newUnblockCommand(),
		newUninstallCommand(),
		newVersionCommand(),
	)
	return root
}

// setFromEnvironment gives each flag that is not on the command line the value
// of its EGRESS_GUARD_ variable.
func setFromEnvironment(flags *pflag.FlagSet) error {
	var errs []error
	flags.VisitAll(func(flag *pflag.Flag) {
		name := "EGRESS_GUARD_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		if value := os.Getenv(name); value != "" && !flag.Changed {
			if err := flags.Set(flag.Name, value); err != nil {
				errs = append(errs, fmt.Errorf("%s: %w", name, err))
			}
		}
	})
	return errors.Join(errs...)
}

// stateDirFlag adds --state-dir to a command that reaches the agent or its state.
func stateDirFlag(cmd *cobra.Command) *string {
	return cmd.Flags().String("state-dir", "/run/egress-guard", "directory of the agent's socket and pins")
}
