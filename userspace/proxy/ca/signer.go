package ca

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"
)

const (
	leafLifetime = 7 * 24 * time.Hour
	// clockSkew backdates every certificate, for clocks that run behind ours.
	clockSkew = time.Hour
)

// A signer is one generation of the CA. Rotation replaces it, cache and all.
type signer struct {
	files  files
	cert   *x509.Certificate
	key    crypto.PrivateKey
	verify x509.VerifyOptions // as a client that trusts ca.crt would
	// leafKey serves all leaves. It never leaves the process, which holds the
	// CA's key anyway, so a key for each would protect nothing.
	leafKey *ecdsa.PrivateKey
	leaves  leafCache
	trials  trials
}

func newSigner(f files) (*signer, error) {
	public, err := parseCertificates(f.cert)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", CertFile, err)
	}
	if len(public) == 0 {
		return nil, fmt.Errorf("%s holds no PEM certificate", CertFile)
	}
	private, err := parseCertificates(f.key)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", KeyFile, err)
	}
	s := &signer{files: f, verify: x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}}
	s.trials.certs = slices.Concat(private, public)
	for _, cert := range public {
		s.verify.Roots.AddCert(cert)
	}
	for _, cert := range private {
		s.verify.Intermediates.AddCert(cert)
	}
	if s.cert, s.key, err = findKeyPair(slices.Concat(private, public), f.key); err != nil {
		return nil, err
	}
	if !s.cert.IsCA {
		return nil, fmt.Errorf("%s is the key of a server, not of a CA; make a CA with 'egress-guard ca init'", KeyFile)
	}
	if _, err := s.cert.Verify(s.verify); err != nil {
		return nil, fmt.Errorf("%s and %s must be an unexpired pair from one 'egress-guard ca init': %w", CertFile, KeyFile, err)
	}
	s.leafKey, err = newKey()
	return s, err
}

// findKeyPair returns the key in keyPEM, and the candidate that belongs to it.
func findKeyPair(candidates []*x509.Certificate, keyPEM string) (*x509.Certificate, crypto.PrivateKey, error) {
	var err error
	for _, cert := range candidates {
		var pair tls.Certificate
		if pair, err = tls.X509KeyPair(encodeCertificate(cert), []byte(keyPEM)); err == nil {
			return cert, pair.PrivateKey, nil
		}
	}
	return nil, nil, fmt.Errorf("%s must hold the unencrypted PEM key of a certificate in it or in %s: %w", KeyFile, CertFile, err)
}

// canSign finds out by signing a leaf for host, unless the answer is known.
func (s *signer) canSign(host string) error {
	return s.trials.outcome(host, func() error {
		_, err := s.mint(host)
		return err
	})
}

// mint signs a leaf for host, and checks it as a client will.
func (s *signer) mint(host string) (*tls.Certificate, error) {
	now := time.Now()
	template := &x509.Certificate{
		// No common name: clients would hold it against the name constraints too.
		Subject:               pkix.Name{Organization: []string{"egress-guard"}},
		NotBefore:             now.Add(-clockSkew),
		NotAfter:              now.Add(leafLifetime),
		KeyUsage:              x509.KeyUsageDigitalSignature,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
	}
	if addr, err := netip.ParseAddr(host); err == nil {
		template.IPAddresses = []net.IP{addr.Unmap().AsSlice()}
	} else {
		template.DNSNames = []string{host}
	}
	leaf, err := sign(template, s.cert, s.leafKey.Public(), s.key)
	if err != nil {
		return nil, fmt.Errorf("the CA cannot sign for %q: %w", host, err)
	}
	chains, err := leaf.Verify(s.verify)
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.CANotAuthorizedForThisName {
		err = errors.New("its name constraints leave that host out")
	}
	if err != nil {
		return nil, fmt.Errorf("the CA cannot sign for %q: %w; make a new one with 'egress-guard ca init' and a --host for it", host, err)
	}
	// Clients have the root, and need all that lies between.
	chain := slices.MaxFunc(chains, func(a, b []*x509.Certificate) int { return len(a) - len(b) })
	cert := &tls.Certificate{PrivateKey: s.leafKey, Leaf: leaf}
	for _, link := range chain {
		if link == leaf || !slices.Equal(link.RawSubject, link.RawIssuer) {
			cert.Certificate = append(cert.Certificate, link.Raw)
		}
	}
	return cert, nil
}

func newKey() (*ecdsa.PrivateKey, error) {
	return ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
}

// sign leaves the serial number and the key identifiers to crypto/x509.
func sign(template, issuer *x509.Certificate, public crypto.PublicKey, issuerKey crypto.PrivateKey) (*x509.Certificate, error) {
	der, err := x509.CreateCertificate(rand.Reader, template, issuer, public, issuerKey)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}
