package ca

import (
	"crypto/tls"
	"errors"
	"sync"
	"time"
)

const (
	maxLeaves = 4096
	// A function may have mintBurst leaves made at once, and mintRate a second after
	// that. This also bounds how fast it can push its neighbours' out of the cache.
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
