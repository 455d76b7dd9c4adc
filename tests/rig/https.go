package rig

import (
	"crypto/tls"
	"net/http"
	"path/filepath"
	"strconv"
	"strings"

	"egress-guard/tests/pki"
)

// Inspection is what a node needs to inspect HTTPS.
type Inspection struct {
	// Issuer signs for the test's servers, and the agent trusts it.
	*pki.Issuer
	// CADir is the guard's CA, and CAFile the certificate that functions must trust.
	CADir, CAFile string
	// Flags are for Start, and Line is for Policy.
	Flags []string
	Line  string

	node *Node
}

// Inspect runs "ca init" for hosts.
func (n *Node) Inspect(hosts ...string) *Inspection {
	n.Host.t.Helper()
	i := &Inspection{Issuer: pki.New(n.Host.t), CADir: n.Host.t.TempDir(), node: n}
	n.CLI(append([]string{"ca", "init", "--ca-dir", i.CADir, "--host"}, hosts...)...)
	i.CAFile = filepath.Join(i.CADir, "ca.crt")
	i.Flags = []string{"--ca-dir", i.CADir, "--upstream-ca", i.File}
	var quoted []string
	for _, host := range hosts {
		quoted = append(quoted, strconv.Quote(host))
	}
	i.Line = "tls: {inspect: [" + strings.Join(quoted, ", ") + "]}"
	return i
}

// Client returns a client of the function's that trusts only the guard's CA, and
// offers HTTP/2. It asks for serverName, or else for the URL's host.
func (i *Inspection) Client(f *Function, serverName string) *http.Client {
	client := f.Client()
	transport := client.Transport.(*http.Transport)
	transport.TLSClientConfig = &tls.Config{RootCAs: pki.Pool(i.node.Host.t, i.CAFile), ServerName: serverName}
	transport.ForceAttemptHTTP2 = true
	return client
}

// ServeHTTPS is Serve over TLS, with the given ALPN protocols.
func (h *Host) ServeHTTPS(port int, cert tls.Certificate, handler http.Handler, protocols ...string) *Server {
	h.t.Helper()
	s := h.serve(tls.NewListener(h.Listen(port), &tls.Config{Certificates: []tls.Certificate{cert}, NextProtos: protocols}), handler)
	s.URL, s.URL6 = "https://"+s.Addr, "https://"+s.Addr6
	return s
}
