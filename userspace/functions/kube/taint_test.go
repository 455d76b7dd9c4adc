package kube

import (
	"errors"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"time"
)

func TestTaintIsRemovedOnlyWhileReady(t *testing.T) {
	inBubble(t, func(n *node) {
		putNode := func(taints string) {
			n.server.put(nodesPath+"/node-1", `{"apiVersion":"v1","kind":"Node",
				"metadata":{"name":"node-1","resourceVersion":"2"},"spec":{"taints":[`+taints+`]}}`)
		}
		expectPatches := func(when string, want ...string) {
			n.t.Helper()
			n.server.mu.Lock()
			defer n.server.mu.Unlock()
			if !slices.Equal(n.server.patches, want) {
				n.t.Errorf("%s: got %q, want %q", when, n.server.patches, want)
			}
			n.server.patches = nil
		}
		removal := func(index string) string {
			return `{"op":"test","path":"/spec/taints/` + index + `/key","value":"new"},{"op":"remove","path":"/spec/taints/` + index + `"}`
		}
		var ready atomic.Bool
		putNode(`{"key":"new","effect":"NoSchedule"},{"key":"other"},{"key":"new","effect":"NoExecute"}`)
		go n.start().RemoveTaint(n.t.Context(), "new", func() error {
			if !ready.Load() {
				return errors.New("starting")
			}
			return nil
		})
		pass(time.Minute)
		expectPatches("before the agent is ready")

		n.server.answerWith(http.StatusForbidden)
		ready.Store(true)
		pass(time.Minute)
		n.server.answerWith(0)
		pass(retryInterval)
		expectPatches("after refusals", "["+removal("2")+","+removal("0")+"]")

		putNode(`{"key":"other"}`)
		pass(time.Minute)
		expectPatches("with only another's taint")

		putNode(`{"key":"other"},{"key":"new"}`)
		pass(time.Minute)
		expectPatches("when the taint comes late", "["+removal("1")+"]")
	})
}
