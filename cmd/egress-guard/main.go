// Command egress-guard stops runaway call loops between serverless functions.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"egress-guard/userspace/linux/memory"
)

func main() {
	memory.PaceCollector()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := newRootCommand().ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "egress-guard:", err)
		os.Exit(1)
	}
}
