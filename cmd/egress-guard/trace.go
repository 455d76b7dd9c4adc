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
		Use:   "trace ID|FUNCTION",
		Short: "Show the calls of a refused or nearly spent trace, or of a function",
		Long: `Show which functions called which on one trace, where it was stopped, and when it
resets. ID is the traceId of a 429, the trace_id of a log line, or a whole
traceparent. The agent follows a trace once it has used half its budget.

Given a function, show the paths that it has called since it used half of a global
or total budget, the hosts that it sends to unread, and its hottest traces.`,
		Example: "  sudo egress-guard trace 4bf92f3577b34da6a3ce929d0e0e4736\n  sudo egress-guard trace checkout",
		Args:    needArgs(cobra.ExactArgs(1), "give one trace id or function"),
	}
	stateDir, asJSON := stateDirFlag(cmd), jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		client := admin.Client{StateDir: *stateDir}
		var parent trace.Parent
		parent.Add([]byte(strings.TrimSpace(args[0])))
		id := parent.ID()
		if id.IsZero() {
			var err error
			if id, err = trace.ParseID(strings.TrimSpace(args[0])); err != nil {
				return traceFunction(cmd, client, args[0], *asJSON, err)
			}
		}
		report, err := client.Trace(cmd.Context(), id)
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

// traceFunction shows the calls of a function. notAnID says why name is no trace id.
func traceFunction(cmd *cobra.Command, client admin.Client, name string, asJSON bool, notAnID error) error {
	status, err := client.Status(cmd.Context())
	if err != nil {
		return err
	}
	status.Functions = view.WithValues(status.Functions)
	function, found := functionNamed(status, name)
	if !found {
		return fmt.Errorf("%w; nor is it a function; 'egress-guard top' lists the functions and the hottest traces", notAnID)
	}
	traces, err := client.Hottest(cmd.Context())
	if err != nil {
		return err
	}
	calls := view.NewFunctionCalls(function, traces)
	if asJSON {
		return view.JSON(cmd.OutOrStdout(), calls)
	}
	return view.Function(cmd.OutOrStdout(), calls)
}
