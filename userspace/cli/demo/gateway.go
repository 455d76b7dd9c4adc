package demo

import (
	"crypto/tls"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"path/filepath"
	"time"

	"egress-guard/userspace/cli/sandbox"
	"egress-guard/userspace/proxy/ca"
)

// gatewayName is the name in the gateway's certificate.
const gatewayName = "gateway.example"

// startGateway serves HTTPS on a host of its own, with a cable to each function.
// It passes /NAME on to that function in plain HTTP, and is not guarded.
func (s *stage) startGateway() error {
	host, err := s.newHost()
	if err != nil {
		return err
	}
	routes := http.NewServeMux()
	for i := range s.functions {
		f := &s.functions[i]
		addr := netip.AddrFrom4([4]byte{10, 0, byte(i + 1), 1})
		f.gateway = netip.AddrPortFrom(addr.Next(), 443)
		if err := sandbox.Connect(
			sandbox.End{Host: f.host, Interface: "eth1", Addrs: []netip.Prefix{netip.PrefixFrom(addr, 24)}},
			sandbox.End{Host: host, Interface: f.name, Addrs: []netip.Prefix{netip.PrefixFrom(f.gateway.Addr(), 24)}},
		); err != nil {
			return err
		}
		routes.Handle("/"+f.name, &httputil.ReverseProxy{
			Transport: clientOn(host).Transport,
			Rewrite:   func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = "http", addr.String() },
		})
	}

	cert, err := s.gatewayCertificate()
	if err != nil {
		return err
	}
	var listener net.Listener
	if err := host.Do(func() (err error) {
		listener, err = net.ListenTCP("tcp4", &net.TCPAddr{Port: 443})
		return err
	}); err != nil {
		return err
	}
	s.gateway = &http.Server{
		Handler: routes, ReadHeaderTimeout: time.Minute,
		TLSConfig: &tls.Config{Certificates: []tls.Certificate{*cert}},
	}
	s.processes.Go(func() { _ = s.gateway.ServeTLS(listener, "", "") })
	return nil
}

// gatewayCertificate comes from a CA that stands for a public one: the
// functions trust it, and the agent is not told of it.
func (s *stage) gatewayCertificate() (*tls.Certificate, error) {
	dir := filepath.Dir(s.rootsPath())
	if err := ca.Init(dir, []string{gatewayName}); err != nil {
		return nil, err
	}
	issuer, err := ca.Open(dir)
	if err != nil {
		return nil, err
	}
	return issuer.Leaf("gateway", gatewayName)
}

func (s *stage) rootsPath() string { return filepath.Join(s.box.Dir, "gateway", ca.CertFile) }
