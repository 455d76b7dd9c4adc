package kube

import (
	"context"
	"time"
)

const (
	// maxWait bounds how long a connection is held for want of an answer.
	maxWait = 5 * time.Second
	// maxStart bounds the looks at a container's cgroup in which nothing starts.
	maxStart = 2 * time.Minute
	// pollInterval paces the looks at a container that is starting. Nothing
	// announces that a process has mounted a file.
	pollInterval = 20 * time.Millisecond
)

// A wait is for a pod to be reported, or for a container to be named.
type wait struct {
	identity

	at       location
	began    time.Time
	deadline time.Time
	starting bool // at the last look
	over     bool
}

// waitFor returns the wait of a pod's or a container's cgroup, and begins it
// if there is none. The caller holds p.mu.
func (p *Pods) waitFor(cgroup string, at location) *wait {
	w := p.waits[cgroup]
	if w == nil {
		w = &wait{at: at, began: time.Now(), deadline: time.Now().Add(maxWait)}
		p.waits[cgroup] = w
		if !p.advance(cgroup, w) {
			signal(p.wake)
		}
	}
	return w
}

// advance ends a wait if it can, and reports whether it is over. The caller holds p.mu.
func (p *Pods) advance(cgroup string, w *wait) bool {
	now := time.Now()
	if cgroup == w.at.podCgroup {
		w.over = p.pods[w.at.uid] != nil || !now.Before(w.deadline)
		return w.over
	}
	// The wait counts from the first look after the start, however late that comes.
	wasStarting := w.starting
	w.identity, w.starting = identify(p.procDir, p.opts.CgroupRoot+cgroup, w.at.uid)
	if (w.starting || wasStarting) && now.Sub(w.began) < maxStart {
		w.deadline = now.Add(maxWait) // nothing can be held yet
	}
	w.over = w.name != "" || w.sandbox || !now.Before(w.deadline)
	return w.over
}

// settleWaits advances the waits, and sleeps while there are none.
func (p *Pods) settleWaits(ctx context.Context) {
	var poll <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-p.wake:
		case <-poll:
		}

		poll = nil
		p.mu.Lock()
		for cgroup, w := range p.waits {
			switch {
			case w.over:
			case p.advance(cgroup, w):
				p.cgroupChanged(cgroup)
			case poll == nil:
				poll = time.After(pollInterval)
			}
		}
		p.mu.Unlock()
	}
}
