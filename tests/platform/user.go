package platform

import (
	"bytes"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"

	"egress-guard/tests/rig"
)

// A User calls functions from outside the platform, over HTTPS. Its methods are
// for any goroutine.
type User struct{ client *http.Client }

// User returns a new user, with a connection of its own.
func (p *Platform) User() *User {
	client := &http.Client{Timeout: rig.Patience, Transport: &http.Transport{
		ForceAttemptHTTP2: true,
		TLSClientConfig:   &tls.Config{RootCAs: p.issuer.Pool},
		DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return p.users.DialContext(ctx, network, p.gateway.Addr(443))
		},
	}}
	p.t.Cleanup(client.CloseIdleConnections)
	return &User{client}
}

// Visit makes a request that the function answers without calling anything.
func (u *User) Visit(function string, trace rig.Trace) (rig.Reply, error) {
	return rig.Fetch(u.client, publicURL(function), trace)
}

// Served makes count visits, and returns how many ended in 200.
func (u *User) Served(count int, function string, trace rig.Trace) (served int) {
	for range count {
		if reply, err := u.Visit(function, trace); err == nil && reply.Status == http.StatusOK {
			served++
		}
	}
	return served
}

// Probe asks a function for its health as a kubelet does: from its node, on a
// new connection, and with no trace.
func (p *Platform) Probe(function string) (rig.Reply, error) {
	f := p.instance(function)
	transport := &http.Transport{DialContext: p.Nodes[f.Node].DialContext, DisableKeepAlives: true}
	url := "http://" + f.container.Host.Addr(publicPort) + pathPrefix + function
	return rig.Fetch(&http.Client{Timeout: rig.Patience, Transport: transport}, url, rig.Untraced)
}

func (u *User) post(function string, trace rig.Trace, body []byte) (rig.Reply, error) {
	request, err := http.NewRequest(http.MethodPost, publicURL(function), bytes.NewReader(body))
	if err != nil {
		return rig.Reply{}, err
	}
	if trace != rig.Untraced {
		request.Header.Set("traceparent", trace.Parent())
	}
	response, err := u.client.Do(request)
	if err != nil {
		return rig.Reply{}, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	return rig.Reply{Status: response.StatusCode, Header: response.Header, Body: string(answer)}, err
}

const pathPrefix = "/functions/v1/"

func publicURL(function string) string { return string(HTTPS) + pathPrefix + function }
