package ca

import (
	"bytes"
	"context"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func newDir(t *testing.T, hosts ...string) string {
	dir := filepath.Join(t.TempDir(), "ca")
	check(Init(dir, hosts))
	return dir
}

func writeDir(t *testing.T, f files) string {
	dir := t.TempDir()
	check(os.WriteFile(filepath.Join(dir, CertFile), []byte(f.cert), 0o600))
	check(os.WriteFile(filepath.Join(dir, KeyFile), []byte(f.key), 0o600))
	return dir
}

// trusted verifies cert as a client that has only dir's ca.crt.
func trusted(dir string, cert *tls.Certificate, host string) error {
	opts := x509.VerifyOptions{DNSName: host, Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}
	opts.Roots.AppendCertsFromPEM(must(os.ReadFile(filepath.Join(dir, "ca.crt"))))
	for _, der := range cert.Certificate[1:] {
		opts.Intermediates.AddCert(must(x509.ParseCertificate(der)))
	}
	_, err := parsed(cert).Verify(opts)
	return err
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want one with %q", err, text)
	}
}

func TestSignsForNamedHostsOnly(t *testing.T) {
	for _, tc := range []struct{ hosts, can, cannot string }{
		{"API.test. *.fn.test", "api.test a.fn.test *.fn.test", "test *.test xapi.test other.example 10.0.0.1 ::1"},
		{"10.1.2.3 fd00::/64", "10.1.2.3 fd00::7", "10.1.2.4 fd01::7 api.test"},
		{"10.0.0.0/8 localhost", "10.9.9.9 localhost", "11.0.0.1 ::1"},
	} {
		a := must(Open(newDir(t, strings.Fields(tc.hosts)...)))
		for host := range strings.FieldsSeq(tc.can) {
			if err := a.CanSign(host); err != nil {
				t.Errorf("CA for %s: %v", tc.hosts, err)
			}
		}
		for host := range strings.FieldsSeq(tc.cannot) {
			wantError(t, a.CanSign(host), "name constraints leave that host out")
		}
	}
}

// countingKey counts the signatures that a key makes.
type countingKey struct {
	crypto.Signer
	signatures int
}

func (k *countingKey) Sign(random io.Reader, digest []byte, opts crypto.SignerOpts) ([]byte, error) {
	k.signatures++
	return k.Signer.Sign(random, digest, opts)
}

func TestAskingAgainSignsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := newDir(t, "a.test")
		a := must(Open(dir))
		s := a.signer.Load()
		key := &countingKey{Signer: s.key.(crypto.Signer)}
		s.key = key
		for range 10 {
			check(a.CanSign("a.test"))
			wantError(t, a.CanSign("b.test"), "name constraints")
			time.Sleep(5 * time.Second)
		}
		if key.signatures != 2 {
			t.Errorf("%d signatures for two hosts", key.signatures)
		}

		a.dir = newDir(t, "b.test")
		must(a.reload())
		wantError(t, a.CanSign("a.test"), "name constraints")
		check(a.CanSign("b.test"))

		time.Sleep(time.Until(a.signer.Load().cert.NotAfter) - time.Second)
		check(a.CanSign("b.test"))
		time.Sleep(2 * time.Second)
		wantError(t, a.CanSign("b.test"), "expired")
	})
}

// Java looks at the intermediate's constraints only.
func TestKeyIsBoundByTheIntermediate(t *testing.T) {
	f := must(readFiles(newDir(t, "api.test")))
	if roots := must(parseCertificates(f.cert)); len(roots) != 1 || strings.Count(f.cert+f.key, "BEGIN PRIVATE KEY") != 1 {
		t.Fatalf("want one root and one key, got:\n%s", f.cert)
	}
	cert := must(newSigner(f)).cert
	if bytes.Equal(cert.RawSubject, cert.RawIssuer) || !cert.MaxPathLenZero {
		t.Error("the key belongs to a root, or may sign further CAs")
	}
	if fmt.Sprint(cert.PermittedDNSDomains, cert.ExcludedIPRanges) != fmt.Sprint([]string{"api.test"}, []string{"0.0.0.0/0", "::/0"}) {
		t.Errorf("constraints are %v and not %v", cert.PermittedDNSDomains, cert.ExcludedIPRanges)
	}
}

func TestLeafSatisfiesStrictClients(t *testing.T) {
	dir := newDir(t, "api.test", "10.0.0.1")
	a := must(Open(dir))
	for _, host := range []string{"api.test", "10.0.0.1"} {
		cert := must(a.Leaf("f", host))
		if err := trusted(dir, cert, host); err != nil {
			t.Error(err)
		}
		issuer := must(x509.ParseCertificate(cert.Certificate[1]))
		if len(parsed(cert).AuthorityKeyId) == 0 || len(issuer.AuthorityKeyId) == 0 || issuer.KeyUsage&x509.KeyUsageCertSign == 0 {
			t.Error("an authority key id or the CA's key usage is missing")
		}
		if net.ParseIP(host) != nil && len(parsed(cert).DNSNames) > 0 {
			t.Errorf("address %s is signed as a name", host)
		}
	}
}

func TestInitNeverOverwrites(t *testing.T) {
	dir := newDir(t, "api.test")
	key := filepath.Join(dir, KeyFile)
	if mode := must(os.Stat(key)).Mode(); mode != 0o600 {
		t.Errorf("the key has mode %v", mode)
	}
	before := must(readFiles(dir))
	wantError(t, Init(dir, []string{"b.test"}), "never overwritten")
	if must(readFiles(dir)) != before {
		t.Error("the files changed")
	}
	check(os.Remove(key))
	wantError(t, Init(dir, []string{"b.test"}), "ca.crt exists")
	if _, err := os.Stat(key); err == nil {
		t.Error("a key that does not fit ca.crt was left behind")
	}
}

func TestInitRejectsWhatIsNoHost(t *testing.T) {
	for _, host := range []string{"", "*", ".", "https://a.test", "a.test:443", "a.*.test", "bücher.test", "a b", "10.0.0.256"} {
		wantError(t, Init(t.TempDir(), []string{host}), "want a name")
	}
}

// The files in testdata/v1 guard nothing. Never regenerate them: they stand for
// the directories that users have.
func TestOpensFirstFormat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)))
		cert := must(must(Open("testdata/v1")).Leaf("f", "fixture.test"))
		if err := trusted("testdata/v1", cert, "fixture.test"); err != nil {
			t.Error(err)
		}
	})
}

func TestOpen(t *testing.T) {
	good, other := must(readFiles(newDir(t, "a.test"))), must(readFiles(newDir(t, "a.test")))
	bareKey, intermediate, _ := strings.Cut(good.key, "-----END PRIVATE KEY-----\n")
	bareKey += "-----END PRIVATE KEY-----\n"
	windows := func(s string) string { return "\ufeff" + strings.ReplaceAll(s, "\n", "\r\n") }

	for name, f := range map[string]files{
		"saved on Windows":      {windows(good.cert), windows(good.key)},
		"two roots":             {other.cert + good.cert, good.key},
		"certificate in ca.crt": {intermediate + good.cert, bareKey},
	} {
		cert := must(must(Open(writeDir(t, f))).Leaf("f", "a.test"))
		if err := trusted(writeDir(t, good), cert, "a.test"); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
	for text, dir := range map[string]string{
		"make a CA with":     t.TempDir(),
		"no PEM certificate": writeDir(t, files{"", good.key}),
		"unencrypted PEM":    writeDir(t, files{good.cert, bareKey}),
		"unexpired pair":     writeDir(t, files{other.cert, good.key}),
	} {
		_, err := Open(dir)
		wantError(t, err, text)
	}
}

func TestWatchFollowsASecretMount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mount := t.TempDir()
		swap := func(dir string) {
			check(os.Symlink(dir, filepath.Join(mount, "..data_tmp")))
			check(os.Rename(filepath.Join(mount, "..data_tmp"), filepath.Join(mount, "..data")))
			time.Sleep(3 * pollInterval)
			synctest.Wait()
		}
		first, second := newDir(t, "a.test"), newDir(t, "a.test")
		swap(first)
		for _, name := range []string{CertFile, KeyFile} {
			check(os.Symlink(filepath.Join("..data", name), filepath.Join(mount, name)))
		}
		a := must(Open(mount))
		var (
			log      bytes.Buffer // read it once Watch has returned
			changes  atomic.Int32
			watching sync.WaitGroup
		)
		ctx, stop := context.WithCancel(t.Context())
		watching.Go(func() { check(a.Watch(ctx, slog.New(slog.NewTextHandler(&log, nil)), func() { changes.Add(1) })) })

		swap(writeDir(t, files{"broken", "broken"}))
		if err := trusted(first, must(a.Leaf("f", "a.test")), "a.test"); err != nil {
			t.Errorf("with broken files: %v", err)
		}
		swap(second)
		if err := trusted(second, must(a.Leaf("f", "a.test")), "a.test"); err != nil || changes.Load() != 1 {
			t.Errorf("after rotation: %v, %d changes", err, changes.Load())
		}
		stop()
		watching.Wait()
		if strings.Count(log.String(), "cannot reload") != 1 {
			t.Errorf("want one line about the broken files, got:\n%s", &log)
		}
	})
}

func TestLeavesAndTheCAExpire(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := must(Open(newDir(t, "a.test")))
		first := must(a.Leaf("f", "a.test"))
		if must(a.Leaf("g", "a.test")) != first {
			t.Error("the leaf was not cached")
		}
		time.Sleep(leafLifetime / 2)
		if must(a.Leaf("f", "a.test")) == first {
			t.Error("an old leaf was not renewed")
		}

		time.Sleep(time.Until(time.Now().AddDate(lifetimeYears, 0, 0)))
		wantError(t, a.CanSign("a.test"), "expired")
		var log bytes.Buffer
		ctx, cancel := context.WithTimeout(t.Context(), 5*pollInterval)
		defer cancel()
		check(a.Watch(ctx, slog.New(slog.NewTextHandler(&log, nil)), nil))
		if strings.Count(log.String(), "rotate it") != 1 {
			t.Errorf("want one warning, got:\n%s", &log)
		}
	})
}

func TestMintingIsLimitedPerFunction(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := must(Open(newDir(t, "test")))
		must(a.Leaf("flood", "cached.test"))
		for range mintBurst - 1 {
			a.mints.Allow("flood")
		}
		if _, err := a.Leaf("flood", "new.test"); !errors.Is(err, ErrTooManyNames) {
			t.Errorf("past the allowance: %v", err)
		}
		must(a.Leaf("flood", "cached.test"))
		must(a.Leaf("neighbour", "neighbour.test"))

		time.Sleep(time.Second)
		must(a.Leaf("flood", "new.test"))
	})
}

func TestCacheIsBounded(t *testing.T) {
	var c leafCache
	for i := range 2 * maxLeaves {
		c.put(fmt.Sprint(i), &tls.Certificate{Leaf: new(x509.Certificate)})
	}
	if len(c.byHost) != maxLeaves {
		t.Errorf("%d leaves are cached, want %d", len(c.byHost), maxLeaves)
	}
}

func TestUpstreamRoots(t *testing.T) {
	dir := newDir(t, "a.test")
	signer := must(Open(dir)).signer.Load().cert
	if _, err := signer.Verify(x509.VerifyOptions{Roots: must(UpstreamRoots(filepath.Join(dir, CertFile)))}); err != nil {
		t.Errorf("with the extra root: %v", err)
	}
	if _, err := signer.Verify(x509.VerifyOptions{Roots: must(UpstreamRoots(""))}); err == nil {
		t.Error("an unknown CA is trusted")
	}
	_, err := UpstreamRoots(filepath.Join(writeDir(t, files{}), CertFile))
	wantError(t, err, "no PEM certificate")
}

func parsed(cert *tls.Certificate) *x509.Certificate {
	return must(x509.ParseCertificate(cert.Certificate[0]))
}
