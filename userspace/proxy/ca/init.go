package ca

import (
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

const lifetimeYears = 10

var hostName = regexp.MustCompile(`^([a-z0-9_-]{1,63}\.)*[a-z0-9_-]*[a-z_-][a-z0-9_-]*$`)

// Init makes a CA in dir that is valid for hosts only. A host is a name, an IP
// address or a CIDR range. X.509 cannot portably tell a name from the names
// below it, so "name" and "*.name" both cover all of those.
//
// Init never overwrites a file.
func Init(dir string, hosts []string) error {
	template, err := constrainedTemplate(hosts)
	if err != nil {
		return err
	}
	f, err := generate(template)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	keyPath := filepath.Join(dir, KeyFile)
	if err := writeNew(keyPath, f.key, 0o600); err != nil {
		return err
	}
	if err := writeNew(filepath.Join(dir, CertFile), f.cert, 0o644); err != nil {
		return errors.Join(err, os.Remove(keyPath))
	}
	return nil
}

func constrainedTemplate(hosts []string) (*x509.Certificate, error) {
	if len(hosts) == 0 {
		return nil, errors.New("a CA needs at least one --host")
	}
	now := time.Now()
	t := &x509.Certificate{
		NotBefore:                   now.Add(-clockSkew),
		NotAfter:                    now.AddDate(lifetimeYears, 0, 0),
		KeyUsage:                    x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		IsCA:                        true,
		BasicConstraintsValid:       true,
		PermittedDNSDomainsCritical: true,
	}
	for _, host := range hosts {
		name := strings.TrimSuffix(strings.TrimPrefix(strings.ToLower(host), "*."), ".")
		if prefix, ok := parseRange(host); ok {
			t.PermittedIPRanges = append(t.PermittedIPRanges, ipNet(prefix))
		} else if !hostName.MatchString(name) {
			return nil, fmt.Errorf("--host %q: want a name such as api.example.com or *.example.com (ASCII, with no scheme or port), an IP address or a CIDR range", host)
		} else if !slices.Contains(t.PermittedDNSDomains, name) {
			t.PermittedDNSDomains = append(t.PermittedDNSDomains, name)
		}
	}
	// A kind of name that the constraints do not mention is left free.
	if len(t.PermittedDNSDomains) == 0 {
		t.PermittedDNSDomains = []string{"invalid"} // reserved by RFC 2606
	}
	if len(t.PermittedIPRanges) == 0 {
		t.ExcludedIPRanges = []*net.IPNet{ipNet(netip.MustParsePrefix("0.0.0.0/0")), ipNet(netip.MustParsePrefix("::/0"))}
	}
	return t, nil
}

func parseRange(host string) (netip.Prefix, bool) {
	if addr, err := netip.ParseAddr(host); err == nil {
		addr = addr.Unmap()
		return netip.PrefixFrom(addr, addr.BitLen()), true
	}
	prefix, err := netip.ParsePrefix(host)
	return prefix.Masked(), err == nil
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

// generate makes a root and an intermediate from template, and drops the root's key.
func generate(template *x509.Certificate) (files, error) {
	rootKey, err := newKey()
	if err != nil {
		return files{}, err
	}
	key, err := newKey()
	if err != nil {
		return files{}, err
	}
	// Names of their own let an old and a new CA share a trust store during rotation.
	id := rand.Text()[:8]

	template.Subject = pkix.Name{CommonName: "egress-guard root " + id}
	template.MaxPathLen = 1
	root, err := sign(template, template, rootKey.Public(), rootKey)
	if err != nil {
		return files{}, err
	}

	template.Subject = pkix.Name{CommonName: "egress-guard signer " + id}
	template.MaxPathLen, template.MaxPathLenZero = 0, true
	template.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	intermediate, err := sign(template, root, key.Public(), rootKey)
	if err != nil {
		return files{}, err
	}

	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return files{}, err
	}
	return files{
		cert: string(encodeCertificate(root)),
		key:  string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})) + string(encodeCertificate(intermediate)),
	}, nil
}

func writeNew(path, text string, mode os.FileMode) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if os.IsExist(err) {
		return fmt.Errorf("%s exists, and a CA is never overwritten; choose another --ca-dir", path)
	}
	if err != nil {
		return err
	}
	_, err = f.WriteString(text)
	// The mode is set again because a strict umask would hide ca.crt from functions.
	if err = errors.Join(err, f.Chmod(mode), f.Sync(), f.Close()); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	return nil
}
