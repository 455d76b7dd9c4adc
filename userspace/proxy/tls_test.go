package proxy

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"egress-guard/tests/pki"
	"egress-guard/userspace/proxy/ca"
	"egress-guard/userspace/wire/hello"
)

const tlsPolicy = `
key: %s
cgroup: /fn
tls: {inspect: ["*.seen.test", 192.0.2.1, unsigned.test]}
rules:
  - {matches: '^https://no\.test:8080/$|^https://[^/]*/no$', ttl: 3600, counter: none, budget: {local: 0, global: 0}}
  - {matches: '^https://([a-z.]+\.test|192\.0\.2\.1):8080/$', ttl: 3600, budget: {local: 100, global: 100}}
`

// tlsFixture is a fixture whose function inspects some hosts.
type tlsFixture struct {
	*fixture
	issuer *pki.Issuer
	trust  *x509.CertPool // the guard's CA
	log    bytes.Buffer   // read it once Serve has returned
}

func newTLSFixture(t *testing.T) *tlsFixture {
	f := &tlsFixture{fixture: newFixture(t), issuer: pki.New(t)}
	dir := t.TempDir()
	err := ca.Init(dir, []string{"seen.test", "192.0.2.1"})
	if err == nil {
		f.proxy.ca, err = ca.Open(dir)
	}
	if err != nil {
		t.Fatal(err)
	}
	f.trust, f.proxy.roots = pki.Pool(t, filepath.Join(dir, ca.CertFile)), f.issuer.Pool
	f.proxy.log = slog.New(slog.NewTextHandler(&f.log, nil))
	f.bind(fmt.Sprintf(tlsPolicy, "fn-"+rand.Text()))
	return f
}

// handshake returns the errors of both ends. It closes an end that has failed.
func handshake(w *wire, client, server *tls.Config) (c, s *tls.Conn, clientErr, serverErr error) {
	c, s = tls.Client(w.client, client), tls.Server(w.server, server)
	shake := func(conn *tls.Conn) error {
		err := conn.Handshake()
		if err != nil {
			conn.Close()
		}
		return err
	}
	done := make(chan error)
	go func() { done <- shake(s) }()
	return c, s, shake(c), <-done
}

func serving(cert tls.Certificate, protocols ...string) *tls.Config {
	return &tls.Config{Certificates: []tls.Certificate{cert}, NextProtos: protocols}
}

// clientHello returns the first flight of a Go client.
func clientHello(name string) string {
	near, far := net.Pipe()
	defer far.Close()
	go tls.Client(near, &tls.Config{ServerName: name}).Handshake()
	buf := make([]byte, 4096)
	n, _ := far.Read(buf)
	return string(buf[:n])
}

func TestUninspectedTLSIsChargedOnceAndUntouched(t *testing.T) {
	f := newTLSFixture(t)
	c, s, clientErr, serverErr := handshake(f.connect(), &tls.Config{ServerName: "Other.test", RootCAs: f.issuer.Pool}, serving(f.issuer.Issue("other.test")))
	if clientErr != nil || serverErr != nil {
		t.Fatal(clientErr, serverErr)
	}
	io.WriteString(c, get("/no"))
	if req, err := http.ReadRequest(bufio.NewReader(s)); err != nil || req.URL.Path != "/no" {
		t.Fatal(req, err)
	}
	f.wantCharged(1, 0)
	if n := f.stats().Connections["tls"]; n != 1 {
		t.Errorf("connections are %v", f.stats().Connections)
	}
}

func TestUninspectedTLSOverBudget(t *testing.T) {
	hello := clientHello("no.test")
	var tiny strings.Builder // the same, one byte to a record
	for _, b := range []byte(hello[5:]) {
		tiny.Write([]byte{22, 3, 1, 0, 1, b})
	}
	for name, parts := range map[string][]string{
		"whole":        {hello},
		"two segments": {hello[:1200], hello[1200:]},
		"tiny records": {tiny.String()},
		"trailing dot": {strings.Replace(clientHello("no.testx"), "no.testx", "no.test.", 1)},
	} {
		t.Run(name, func(t *testing.T) {
			f := newTLSFixture(t)
			w := f.connect()
			for i, part := range parts {
				if i > 0 {
					f.untilRead(w.accepted)
				}
				w.client.send(part)
			}
			w.client.want("\x15\x03\x03\x00\x02\x02\x31")
			w.client.wantEOF()
			w.server.wantEOF()
			f.wantCharged(0, 1)
		})
	}
}

func TestOddTLSIsChargedToTheAddressAndRelayed(t *testing.T) {
	for name, sent := range map[string]string{
		"no ClientHello":   "\x16\x03\x01\x00\x04\x63\x00\x00\x00",
		"huge ClientHello": "\x16\x03\x01\x00\x04\x01\xff\xff\xff",
		"endless records":  "\x16\x03\x01\x00\x04\x01\x00\xff\xff" + strings.Repeat("\x16\x03\x01\x00\x01x", hello.MaxSize/5),
	} {
		t.Run(name, func(t *testing.T) {
			f := newTLSFixture(t)
			w := f.connect()
			w.ask(sent)
			w.tell("reply")
			f.wantCharged(1, 0)
		})
	}
}

func TestServerNameCannotPoseAsAPath(t *testing.T) {
	f := newFixture(t)
	f.bind(`{key: fn, cgroup: /fn, rules: [{matches: '^https://192\.0\.2\.1:8080/$', ttl: 60, budget: {local: 1, global: 1}}]}`)
	f.connect().ask(clientHello("a.test/free?"))
	f.wantCharged(1, 0)
}

func TestInspectedRequestsAreCharged(t *testing.T) {
	for _, tc := range []struct {
		name, host      string
		offers, accepts []string
		version         uint16
		want            string
	}{
		{name: "no ALPN", host: "a.seen.test", accepts: []string{"h2", "http/1.1"}},
		{name: "no SNI", host: "192.0.2.1", offers: []string{"h2", "http/1.1"}},
		{name: "the server's choice", host: "a.seen.test", offers: []string{"h2", "http/1.1"}, accepts: []string{"http/1.1"}, want: "http/1.1"},
		{name: "TLS 1.2", host: "a.seen.test", version: tls.VersionTLS12},
	} {
		t.Run(tc.name, func(t *testing.T) {
			f := newTLSFixture(t)
			w := f.connect()
			c, s, clientErr, serverErr := handshake(w, &tls.Config{ServerName: tc.host, RootCAs: f.trust, NextProtos: tc.offers, MaxVersion: tc.version},
				serving(f.issuer.Issue(tc.host), tc.accepts...))
			if got := c.ConnectionState().NegotiatedProtocol; clientErr != nil || serverErr != nil || got != tc.want {
				t.Fatalf("protocol %q; %v; %v", got, clientErr, serverErr)
			}
			w.client.in, w.server.in = bufio.NewReader(c), bufio.NewReader(s)
			const allowed = "GET / HTTP/1.1\r\nHost: a.seen.test:8080\r\n\r\n"
			for range 2 {
				io.WriteString(c, allowed)
				w.server.want(allowed)
				io.WriteString(s, okReply)
				w.client.want(okReply)
				io.WriteString(c, get("/no"))
				w.client.wantStatus(http.StatusTooManyRequests)
			}
			f.wantCharged(2, 2)
			c.CloseWrite()
			w.server.wantEOF()
			s.Close()
			w.client.wantEOF()
			w.wantServed()
		})
	}
}

func TestInspectionTroubleIsLoggedOnce(t *testing.T) {
	const host = "a.seen.test"
	for name, tc := range map[string]struct {
		spoil func(f *tlsFixture, client, server *tls.Config)
		want  trouble
	}{
		"wrong name": {func(f *tlsFixture, _, s *tls.Config) { s.Certificates[0] = f.issuer.Issue("b.seen.test") }, troubleUpstreamCertificate},
		"expired": {func(f *tlsFixture, _, s *tls.Config) {
			s.Certificates[0] = f.issuer.IssueUntil(time.Now().Add(-time.Hour), host)
		}, troubleUpstreamCertificate},
		"unknown issuer": {func(f *tlsFixture, _, s *tls.Config) { s.Certificates[0] = pki.New(f.t).Issue(host) }, troubleUpstreamCertificate},
		"old upstream":   {func(_ *tlsFixture, _, s *tls.Config) { s.MinVersion, s.MaxVersion = tls.VersionTLS10, tls.VersionTLS10 }, troubleUpstreamHandshake},
		"mutual TLS":     {func(_ *tlsFixture, _, s *tls.Config) { s.ClientAuth = tls.RequireAnyClientCert }, troubleClientCertificate},
		"distrust":       {func(f *tlsFixture, c, _ *tls.Config) { c.RootCAs = f.issuer.Pool }, troubleDistrust},
		"outside the CA": {func(_ *tlsFixture, c, _ *tls.Config) { c.ServerName = "unsigned.test" }, troubleNoLeaf},
		"mutual TLS, 1.2": {func(_ *tlsFixture, _, s *tls.Config) {
			s.ClientAuth, s.MaxVersion = tls.RequireAnyClientCert, tls.VersionTLS12
		}, troubleClientCertificate},
	} {
		t.Run(name, func(t *testing.T) {
			f := newTLSFixture(t)
			client, server := &tls.Config{ServerName: host, RootCAs: f.trust}, serving(f.issuer.Issue(host, "unsigned.test"))
			tc.spoil(f, client, server)
			for range 2 {
				w := f.connect()
				c, s, _, _ := handshake(w, client, server)
				if _, err := c.Read(make([]byte, 1)); err == nil {
					t.Error("the call did not fail")
				}
				if n, _ := s.Read(make([]byte, 1)); n > 0 {
					t.Error("the server was sent data")
				}
				c.Close()
				s.Close()
				w.wantServed()
			}
			log := f.log.String()
			if strings.Count(log, "\n") != 1 || !strings.Contains(log, tc.want.problem) || !strings.Contains(log, tc.want.fix) ||
				!strings.Contains(log, "function="+f.caller.Function()+" host="+client.ServerName) {
				t.Errorf("the log is:\n%s", log)
			}
		})
	}
}

func TestTLSThatOffersNoHTTPIsNeitherChargedNorInspected(t *testing.T) {
	for _, host := range []string{"no.test", "a.seen.test"} {
		f := newTLSFixture(t)
		client := &tls.Config{ServerName: host, RootCAs: f.issuer.Pool, NextProtos: []string{"postgresql"}}
		if _, _, clientErr, serverErr := handshake(f.connect(), client, serving(f.issuer.Issue(host), "postgresql")); clientErr != nil || serverErr != nil {
			t.Fatal(host, clientErr, serverErr)
		}
		f.wantCharged(0, 0)
		if got := f.stats().Connections; got["opaque"] != 1 || got["tls"] != 0 {
			t.Errorf("%s is counted as %v", host, got)
		}
	}
}
