package ca

import (
	"crypto/tls"
	"errors"
	"maps"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

const (
	maxLeaves = 4096
	// A function may have mintBurst leaves made at once, and mintRate a second after that.
	mintBurst = 1000
	mintRate  = 20
)

// ErrTooManyNames means that a function has used up its allowance of new leaves.
var ErrTooManyNames = errors.New("too many new TLS names")

// leafCache holds at most maxLeaves certificates. When it is full an arbitrary
// one goes: making it again takes less time than the handshake that needs it.
type leafCache struct {
	mu     sync.Mutex
	byHost map[string]*tls.Certificate
}

// get returns nil unless host's leaf has half its life left.
func (c *leafCache) get(host string) *tls.Certificate {
	c.mu.Lock()
	defer c.mu.Unlock()
	if cert := c.byHost[host]; cert != nil && time.Until(cert.Leaf.NotAfter) > leafLifetime/2 {
		return cert
	}
	return nil
}

func (c *leafCache) put(host string, cert *tls.Certificate) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byHost == nil {
		c.byHost = make(map[string]*tls.Certificate)
	}
	for victim := range c.byHost {
		if len(c.byHost) < maxLeaves {
			break
		}
		delete(c.byHost, victim)
	}
	c.byHost[host] = cert
}

// allowances limits how fast each function can have leaves made, and thereby
// how fast it can push its neighbours' leaves out of the cache.
type allowances struct {
	mu         sync.Mutex
	byFunction map[string]*rate.Limiter
}

func (a *allowances) spend(function string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.byFunction == nil {
		a.byFunction = make(map[string]*rate.Limiter)
	}
	allowance := a.byFunction[function]
	if allowance == nil {
		// A full allowance is as good as none, so functions that have gone leave nothing.
		maps.DeleteFunc(a.byFunction, func(_ string, l *rate.Limiter) bool { return l.Tokens() >= mintBurst })
		allowance = rate.NewLimiter(mintRate, mintBurst)
		a.byFunction[function] = allowance
	}
	return allowance.Allow()
}
