package limiter_test

import (
	"testing"
	"testing/synctest"

	"egress-guard/userspace/limiter"
	"egress-guard/userspace/limiter/limitertest"
)

func TestConformance(t *testing.T) {
	for name, run := range limitertest.Cases {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { run(t, limiter.NewTable(100)) })
		})
	}
}
