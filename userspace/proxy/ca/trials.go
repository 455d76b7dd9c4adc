package ca

import (
	"crypto/x509"
	"sync"
	"time"
)

const (
	// maxTrials and maxTrialAge keep the hosts of removed policies from piling up.
	maxTrials   = 1 << 16
	maxTrialAge = 24 * time.Hour
)

// trials remembers which hosts a signer could sign for. Every scan of the
// policies asks about all their hosts, and finding out costs a signature.
//
// An answer can change only when one of the CA's certificates becomes valid or
// expires, so all are forgotten then.
type trials struct {
	certs []*x509.Certificate

	mu     sync.Mutex
	byHost map[string]error
	until  time.Time
}

// outcome returns what try returned for host, and calls it if that is not known.
func (t *trials) outcome(host string, try func() error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if now := time.Now(); !now.Before(t.until) || len(t.byHost) >= maxTrials {
		t.byHost, t.until = map[string]error{}, t.nextChange(now)
	}
	err, known := t.byHost[host]
	if !known {
		err = try()
		t.byHost[host] = err
	}
	return err
}

func (t *trials) nextChange(now time.Time) time.Time {
	next := now.Add(maxTrialAge)
	for _, cert := range t.certs {
		for _, change := range []time.Time{cert.NotBefore, cert.NotAfter} {
			if !change.Before(now) && change.Before(next) {
				next = change
			}
		}
	}
	return next
}
