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
	byHost map[string]cachedLeaf
}

type cachedLeaf struct {
	cert    *tls.Certificate
	expires time.Time
}

// get returns nil unless host's leaf has half its life left.
func (c *leafCache) get(host string) *tls.Certificate {
	c.mu.Lock()
	defer c.mu.Unlock()
	if leaf := c.byHost[host]; time.Until(leaf.expires) > leafLifetime/2 {
		return leaf.cert
	}
	return nil
}

// put takes the parsed form out of cert. That is most of its memory, and no handshake needs it.
func (c *leafCache) put(host string, cert *tls.Certificate) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byHost == nil {
		c.byHost = make(map[string]cachedLeaf)
	}
	for victim := range c.byHost {
		if len(c.byHost) < maxLeaves {
			break
		}
		delete(c.byHost, victim)
	}
	c.byHost[host] = cachedLeaf{cert, cert.Leaf.NotAfter}
	cert.Leaf = nil
}
