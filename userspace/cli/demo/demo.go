// Package demo shows a real call loop being stopped.
//
// Two processes, each in a cgroup and a network namespace of its own, call each
// other on every request. The loop runs once with no agent, until the functions
// themselves give up, and twice under "egress-guard run": in plain HTTP, and
// through an HTTPS gateway. Nothing is simulated, and the demo fails unless
// exactly the budget gets through. All of it lives in a [sandbox.Sandbox], so
// the machine's own network is never touched.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
)

// cutoff is where the functions end a loop that nothing else has ended.
const cutoff = 200

// Options configure the demo.
type Options struct {
	// Budget is how many calls the policy allows a trace.
	Budget int
	// Out receives the story.
	Out io.Writer
}

// Run tells the story. It has removed all that it made by the time it returns.
func Run(ctx context.Context, opts Options) (err error) {
	if opts.Budget < 0 || opts.Budget >= cutoff {
		return fmt.Errorf("--budget is %d: choose from 0 to %d, as the loop is cut off at %d calls", opts.Budget, cutoff-1, cutoff)
	}
	s, err := newStage()
	if err != nil {
		return err
	}
	defer func() {
		if err != nil && ctx.Err() != nil {
			err = errors.New("interrupted")
		}
		err = errors.Join(err, s.close())
	}()
	if err := s.startFunctions(); err != nil {
		return err
	}
	say := func(format string, args ...any) { _, _ = fmt.Fprintf(opts.Out, format+"\n", args...) }

	say("Two functions have a bug: each calls the other on every request.\n")
	for _, f := range s.functions {
		say("    %-9s  cgroup %-20s  pid %d", f.name, f.cgroup(), f.pid)
	}

	say("\nWithout egress-guard, one request sets off:\n")
	loop, err := s.visit(ctx, "http")
	if err != nil {
		return err
	}
	say("%s", loop)
	if loop.admitted() != cutoff {
		return fmt.Errorf("the unguarded loop ended after %d calls, not %d", loop.admitted(), cutoff)
	}
	say("%d calls, and only the demo's own cut-off ended them.", loop.admitted())

	policy := fmt.Sprintf(`cgroup: /functions/*
rules:
  - matches: ".*"
    ttl: 60
    budget: {local: %d, global: 50}
`, opts.Budget)
	say("\nNow the same processes under egress-guard, with this policy:\n")
	for line := range strings.Lines(policy) {
		say("    %s", strings.TrimSuffix(line, "\n"))
	}
	if err := s.startAgent(ctx, policy); err != nil {
		return err
	}
	showStopped := func(scheme string) error {
		loop, err := s.visit(ctx, scheme)
		if err != nil {
			return err
		}
		say("\n%s", loop)
		if loop.admitted() != opts.Budget || loop[len(loop)-1].Status != http.StatusTooManyRequests {
			return fmt.Errorf("%d calls got through a budget of %d; the agent logged:\n%s", loop.admitted(), opts.Budget, s.agentLog())
		}
		say("%d calls, exactly the budget. The next never reached %s.", loop.admitted(), loop[len(loop)-1].To)
		return nil
	}
	if err := showStopped("http"); err != nil {
		return err
	}

	say("\nNow they call each other over HTTPS, through https://%s/. The agent has", gatewayName)
	say("no CA and decrypts nothing. It charges each call as the gateway delivers it:")
	return showStopped("https")
}

// loop is the calls that one request set off, in order.
type loop []call

func (l loop) admitted() (count int) {
	for _, c := range l {
		if c.Status == http.StatusOK {
			count++
		}
	}
	return count
}

// String shows how the loop began and how it ended.
func (l loop) String() string {
	const shown = 2 // at each end
	var text strings.Builder
	for i, c := range l {
		switch {
		case i < shown || i >= len(l)-shown:
			fmt.Fprintf(&text, "    %3d  %-9s -> %-9s  %d %s\n", i+1, c.From, c.To, c.Status, http.StatusText(c.Status))
			if c.Detail != "" {
				fmt.Fprintf(&text, "         %s\n", c.Detail)
			}
		case i == shown:
			text.WriteString("    ...\n")
		}
	}
	return text.String()
}
