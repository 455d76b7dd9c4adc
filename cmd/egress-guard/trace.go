package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"egress-guard/userspace/admin"
	"egress-guard/userspace/cli/view"
	"egress-guard/userspace/wire/trace"
)

func newTraceCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "trace ID",
		Short: "Show the calls of a refused or nearly spent trace",
		Long: `Show which functions called which on one trace, where it was stopped, and when it
resets. ID is the traceId of a 429, the trace_id of a log line, or a whole
traceparent. The agent follows a trace once it has used half its budget.`,
		Example: "  sudo egress-guard trace 4bf92f3577b34da6a3ce929d0e0e4736",
		Args:    needArgs(cobra.ExactArgs(1), "give one trace id"),
	}
	stateDir, asJSON := stateDirFlag(cmd), jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		var parent trace.Parent
		parent.Add([]byte(strings.TrimSpace(args[0])))
		id := parent.ID()
		if id.IsZero() {
			var err error
			if id, err = trace.ParseID(strings.TrimSpace(args[0])); err != nil {
				return fmt.Errorf("%w; 'egress-guard top' lists the hottest traces", err)
			}
		}
		report, err := admin.Client{StateDir: *stateDir}.Trace(cmd.Context(), id)
		if err != nil {
			return err
		}
		if *asJSON {
			return view.JSON(cmd.OutOrStdout(), report)
		}
		return view.Trace(cmd.OutOrStdout(), report, time.Now())
	}
	return cmd
}
