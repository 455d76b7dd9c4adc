package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"egress-guard/userspace/admin"
	"egress-guard/userspace/cli/view"
)

func newTopCommand() *cobra.Command {
	interval := time.Second
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Watch the busiest functions and the hottest traces",
		Long: `Show functions by refusals and requests, with the budget that each came closest to
spending in its latest window, and the hottest traces of the last ten minutes.

On a terminal the view is live, until q is pressed. Piped, or with --json, top
measures for one interval, prints plain text or JSON once, and exits.`,
		Example: `  sudo egress-guard top
  sudo egress-guard top --interval 10 | head`,
		Args: cobra.NoArgs,
	}
	stateDir, asJSON := stateDirFlag(cmd), jsonFlag(cmd)
	cmd.Flags().Var((*seconds)(&interval), "interval", "time over which rates are measured")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if interval < 100*time.Millisecond {
			return errors.New("--interval must be at least 100ms")
		}
		ctx, quit := context.WithCancel(cmd.Context())
		defer quit()
		client, out := admin.Client{StateDir: *stateDir}, cmd.OutOrStdout()
		first, err := sample(ctx, client)
		if err != nil {
			return err
		}
		if !*asJSON {
			if screen := view.OpenScreen(cmd.InOrStdin(), out, quit); screen != nil {
				defer screen.Close()
				return liveTop(ctx, screen, client, first, interval)
			}
		}

		select {
		case <-ctx.Done():
			return nil
		case <-time.After(interval):
		}
		second, err := sample(ctx, client)
		if err != nil {
			return err
		}
		if *asJSON {
			return view.JSON(out, view.NewTop(first, second))
		}
		return view.NewTop(first, second).Write(out, 0)
	}
	return cmd
}

func sample(ctx context.Context, client admin.Client) (s view.Sample, err error) {
	if s.Status, err = client.Status(ctx); err != nil {
		return s, err
	}
	s.Time = time.Now()
	s.Traces, err = client.Hottest(ctx)
	return s, err
}

// liveTop outlasts the agent, so that a restart can be watched.
func liveTop(ctx context.Context, screen *view.Screen, client admin.Client, last view.Sample, interval time.Duration) error {
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, syscall.SIGWINCH)
	defer signal.Stop(resized)
	ticker := time.NewTicker(interval)
	defer ticker.Stop()

	frame := view.NewTop(view.Sample{Status: last.Status}, last).Write
	for {
		if err := screen.Draw(frame); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-resized:
		case <-ticker.C:
			if next, failure := sample(ctx, client); failure == nil {
				frame, last = view.NewTop(last, next).Write, next
			} else {
				frame = func(w io.Writer, _ int) error {
					_, err := fmt.Fprintln(w, view.Printable(failure.Error()))
					return err
				}
			}
		}
	}
}
