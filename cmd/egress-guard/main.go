// Command egress-guard stops runaway call loops between serverless functions.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"egress-guard/userspace/logs"

	"egress-guard/userspace/linux/memory"
)

func main() {
	memory.PaceCollector()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := newRootCommand().ExecuteContext(ctx)
	stop()
	if err != nil {
		stderr := logs.NewQueue(os.Stderr) // an agent must exit even if nobody reads its log
		fmt.Fprintln(stderr, "egress-guard:", err)
		stderr.Flush()
		os.Exit(1)
	}
}
