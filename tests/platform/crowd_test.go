//go:build platform

package platform

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"egress-guard/tests/rig"
)

// A crowd is honest users. Each of their requests has a new trace, and has one
// function wait for one call to another.
type crowd struct {
	p        *Platform
	route    []string
	prefix   string // of its orders' ids
	sent     atomic.Int64
	answered atomic.Int64
	stopped  atomic.Bool
	users    sync.WaitGroup
}

// startCrowd keeps so many users at work, until they have sent limit requests or are stopped.
func startCrowd(p *Platform, users int, limit int64, route ...string) *crowd {
	c := &crowd{p: p, route: route, prefix: rand.Text()}
	p.t.Cleanup(c.stop)
	for range users {
		user := p.User()
		c.users.Go(func() {
			for !c.stopped.Load() {
				number := c.sent.Add(1)
				if number > limit || !c.ask(user, number) {
					return
				}
				c.answered.Add(1)
			}
		})
	}
	return c
}

func (c *crowd) id(number int64) string { return fmt.Sprintf("%s-%d-", c.prefix, number) }

func (c *crowd) ask(user *User, number int64) bool {
	body, _ := json.Marshal(order{ // strings and numbers always encode
		ID: c.id(number), Route: c.route, Gateway: HTTP, Wait: true, Width: 1, Hops: 1, Deadline: time.Now().Add(rig.Patience).UnixMilli(),
	})
	reply, err := user.post(c.route[0], rig.NewTrace(), body)
	if err != nil || reply.Status != http.StatusOK {
		c.p.t.Errorf("a user's request: %+v, %v", reply, err)
		return false
	}
	return true
}

// awaitMore waits until so many further requests have been answered.
func (c *crowd) awaitMore(more int64) {
	c.p.t.Helper()
	goal := c.answered.Load() + more
	rig.Eventually(c.p.t, "the users' answers", func() bool { return c.answered.Load() >= goal })
}

func (c *crowd) stop() {
	c.stopped.Store(true)
	c.users.Wait()
}

// wantServed checks the calls of the requests after the first so many. The users must have ended.
func (c *crowd) wantServed(after int64) {
	c.p.t.Helper()
	var failed []string
	for number := after + 1; number <= c.answered.Load(); number++ {
		rig.Eventually(c.p.t, "the function's report", func() bool {
			if _, found := c.p.reports.byID[c.id(number)]; found {
				return true
			}
			c.p.collectReports()
			return false
		})
		if calls := c.p.reports.byID[c.id(number)].Calls; len(calls) != 1 || calls[0].Status != http.StatusOK {
			failed = append(failed, fmt.Sprintf("%d: %+v", number, calls))
		}
	}
	if len(failed) > 0 {
		c.p.t.Errorf("%d users failed:\n%s", len(failed), strings.Join(failed[:min(len(failed), 5)], "\n"))
	}
}
