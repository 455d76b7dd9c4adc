// Package ca is the certificate authority with which the agent stands in for
// the HTTPS hosts that policies inspect.
//
// A CA is a directory of two PEM files, and every release reads this layout:
//
//	ca.crt  the root certificate, which functions trust; public
//	ca.key  the signing key, and the intermediate certificate that belongs to it
//
// [Init] throws the root's key away, so the only key left is bound by the
// intermediate's name constraints. Constraints on the root alone would not do,
// because Java ignores those of any certificate that it trusts directly. For
// the same reason the intermediate stays out of ca.crt.
//
// An operator's own CA works too: the key's certificate may be in either file,
// as long as it is in ca.crt or chains to a certificate there.
package ca

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"egress-guard/userspace/logs"
)

// The files of a CA directory.
const (
	CertFile = "ca.crt"
	KeyFile  = "ca.key"
)

const (
	pollInterval  = time.Second
	expiryWarning = 30 * 24 * time.Hour
)

// An Authority signs leaf certificates. It is safe for concurrent use.
type Authority struct {
	dir    string
	signer atomic.Pointer[signer]
	mints  *logs.Throttle
}

// Open reads the CA in dir.
func Open(dir string) (*Authority, error) {
	files, err := readFiles(dir)
	if err != nil {
		return nil, err
	}
	s, err := newSigner(files)
	if err != nil {
		return nil, fmt.Errorf("CA in %s: %w", dir, err)
	}
	a := &Authority{dir: dir, mints: logs.NewThrottle(mintRate, mintBurst)}
	a.signer.Store(s)
	return a, nil
}

// Certificate returns the text of the ca.crt that is in force.
func (a *Authority) Certificate() string { return a.signer.Load().files.cert }

// CanSign returns an error that names the fix unless clients would accept the
// CA's certificates for hostPattern: a name, "*.name" or an IP address.
// Asking again is cheap.
func (a *Authority) CanSign(hostPattern string) error {
	return a.signer.Load().canSign(hostPattern)
}

// Leaf returns a certificate for host, a name or an IP address. One that is not
// in the cache is made at function's expense, or refused with [ErrTooManyNames].
func (a *Authority) Leaf(function, host string) (*tls.Certificate, error) {
	s := a.signer.Load()
	if leaf := s.leaves.get(host); leaf != nil {
		return leaf, nil
	}
	if !a.mints.Allow(function) {
		return nil, ErrTooManyNames
	}
	leaf, err := s.mint(host)
	if err != nil {
		return nil, err
	}
	s.leaves.put(host, leaf)
	return leaf, nil
}

// Watch follows the directory until ctx ends, and calls changed after it has
// put a rotated CA in force. While the files are broken, the last good CA stays.
//
// It polls. That costs two small reads, and follows every way to rotate alike:
// files rewritten, a Secret's links swapped, or the directory itself replaced.
func (a *Authority) Watch(ctx context.Context, logger *slog.Logger, changed func()) error {
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	var (
		lastError string
		warned    time.Time
	)
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
		rotated, err := a.reload()
		if err == nil {
			lastError = ""
		} else if err.Error() != lastError {
			lastError = err.Error()
			logger.Error("cannot reload the CA; the last good one stays in force", "dir", a.dir, "error", err)
		}
		expires := a.signer.Load().cert.NotAfter
		if rotated {
			logger.Info("reloaded the CA", "dir", a.dir, "expires", expires)
			changed()
		}
		if time.Until(expires) < expiryWarning && time.Since(warned) > 24*time.Hour {
			warned = time.Now()
			logger.Warn("inspected calls fail once the CA has expired; rotate it", "dir", a.dir, "expires", expires)
		}
	}
}

func (a *Authority) reload() (rotated bool, err error) {
	files, err := readFiles(a.dir)
	if err != nil || files == a.signer.Load().files {
		return false, err
	}
	s, err := newSigner(files)
	if err != nil {
		return false, err
	}
	a.signer.Store(s)
	return true, nil
}

// UpstreamRoots returns the roots against which inspected hosts are verified:
// the system's, plus those in extraFile unless that is empty.
func UpstreamRoots(extraFile string) (*x509.CertPool, error) {
	roots, err := x509.SystemCertPool()
	if err != nil {
		return nil, fmt.Errorf("read the system's root certificates: %w", err)
	}
	if extraFile == "" {
		return roots, nil
	}
	text, err := readPEM(extraFile)
	if err != nil {
		return nil, fmt.Errorf("--upstream-ca: %w", err)
	}
	if !roots.AppendCertsFromPEM([]byte(text)) {
		return nil, fmt.Errorf("--upstream-ca: %s holds no PEM certificate; convert a DER file with 'openssl x509 -inform der'", extraFile)
	}
	return roots, nil
}

// files is the text of a CA directory.
type files struct{ cert, key string }

func readFiles(dir string) (f files, err error) {
	if f.cert, err = readPEM(filepath.Join(dir, CertFile)); err == nil {
		f.key, err = readPEM(filepath.Join(dir, KeyFile))
	}
	if os.IsNotExist(err) {
		err = fmt.Errorf("%w; make a CA with 'egress-guard ca init --ca-dir %s --host NAME'", err, dir)
	}
	return f, err
}

// readPEM reads a file without byte order marks, which hide the block after them.
func readPEM(path string) (string, error) {
	data, err := os.ReadFile(path)
	return string(bytes.ReplaceAll(data, []byte("\ufeff"), nil)), err
}

func parseCertificates(text string) ([]*x509.Certificate, error) {
	var certs []*x509.Certificate
	for block, rest := pem.Decode([]byte(text)); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != "CERTIFICATE" {
			continue
		}
		cert, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, err
		}
		certs = append(certs, cert)
	}
	return certs, nil
}

func encodeCertificate(cert *x509.Certificate) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Raw})
}
