// Package pki issues the certificates of the tests' HTTPS servers. It shares no
// code with the product's CA.
package pki

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// An Issuer is a root that lives as long as a test.
type Issuer struct {
	// File holds the root's certificate, and Pool the same.
	File string
	Pool *x509.CertPool

	t    testing.TB
	root tls.Certificate
}

// New makes an Issuer.
func New(t testing.TB) *Issuer {
	i := &Issuer{t: t}
	i.root = i.sign(&x509.Certificate{
		Subject:  pkix.Name{CommonName: "test root " + rand.Text()},
		NotAfter: time.Now().Add(24 * time.Hour), KeyUsage: x509.KeyUsageCertSign, IsCA: true,
	})
	i.File, _ = i.Files(i.root)
	i.Pool = Pool(t, i.File)
	return i
}

// Load returns an Issuer that signs with the key and certificate in one PEM file.
// It has no File or Pool.
func Load(t testing.TB, file string) *Issuer {
	pair, err := tls.LoadX509KeyPair(file, file)
	check(t, err)
	return &Issuer{t: t, root: pair}
}

// Issue returns a server certificate for names and IP addresses.
func (i *Issuer) Issue(hosts ...string) tls.Certificate {
	return i.IssueUntil(time.Now().Add(24*time.Hour), hosts...)
}

// IssueUntil is Issue with an expiry.
func (i *Issuer) IssueUntil(expiry time.Time, hosts ...string) tls.Certificate {
	template := &x509.Certificate{
		Subject:  pkix.Name{Organization: []string{"test server"}},
		NotAfter: expiry, KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return i.sign(template)
}

func (i *Issuer) sign(template *x509.Certificate) tls.Certificate {
	template.NotBefore, template.BasicConstraintsValid = time.Now().Add(-24*time.Hour), true
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(i.t, err)
	parent, parentKey := i.root.Leaf, i.root.PrivateKey
	if parent == nil {
		parent, parentKey = template, key
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), parentKey)
	check(i.t, err)
	leaf, err := x509.ParseCertificate(der)
	check(i.t, err)
	return tls.Certificate{Certificate: append([][]byte{der}, i.root.Certificate...), PrivateKey: key, Leaf: leaf}
}

// Files writes a certificate and its key as PEM, for a server that is another program.
func (i *Issuer) Files(cert tls.Certificate) (certFile, keyFile string) {
	key, err := x509.MarshalPKCS8PrivateKey(cert.PrivateKey)
	check(i.t, err)
	dir := i.t.TempDir()
	certFile, keyFile = filepath.Join(dir, "cert.pem"), filepath.Join(dir, "key.pem")
	check(i.t, os.WriteFile(certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Leaf.Raw}), 0o600))
	check(i.t, os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
	return certFile, keyFile
}

// Pool returns the certificates in a PEM file.
func Pool(t testing.TB, file string) *x509.CertPool {
	text, err := os.ReadFile(file)
	check(t, err)
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(text) {
		t.Fatalf("%s holds no certificate", file)
	}
	return pool
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
