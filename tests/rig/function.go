package rig

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os/exec"
	"testing"
	"time"

	"egress-guard/userspace/cli/sandbox"
)

// Function is a process in a cgroup of a node. The sockets that it makes are
// handed to the test, and stay the function's in the eyes of the kernel.
type Function struct {
	// Host is the function's network namespace: the node's, or a container's own.
	Host   *Host
	Cgroup sandbox.Cgroup

	t         testing.TB
	node      *Node
	puppet    *puppet
	container bool
}

// Function starts a process in the node's own network namespace, in the cgroup
// at path, which is made if need be.
func (n *Node) Function(path string) *Function {
	n.t.Helper()
	return n.function(n.Host, path)
}

// Container starts a process in a new network namespace behind the node, in the
// cgroup at path.
func (n *Node) Container(path string) *Function {
	n.t.Helper()
	host := newHost(n.t)
	host.plugInto(n.Host, n.number, int(n.containers.Add(1)))
	f := n.function(host, path)
	f.container = true
	return f
}

// Sibling starts a process in the function's network namespace and the cgroup at path.
func (f *Function) Sibling(path string) *Function {
	f.t.Helper()
	return f.node.function(f.Host, path)
}

func (n *Node) function(host *Host, path string) *Function {
	n.t.Helper()
	f := &Function{Host: host, Cgroup: n.MakeCgroup(path), t: n.t, node: n}
	f.puppet = startPuppet(f)
	return f
}

// Exit ends the function's process, and leaves its cgroup and namespace.
func (f *Function) Exit() { f.puppet.stop() }

// Remove kills all in the function's cgroup and removes it, as a runtime does.
// A container's namespace ends once the test has closed its sockets there.
func (f *Function) Remove() {
	f.t.Helper()
	f.Exit()
	Check(f.t, f.Cgroup.Remove())
	if f.container {
		f.Host.close()
	}
}

// Spawn starts a command in the function's cgroup and network namespace.
func (f *Function) Spawn(cmd *exec.Cmd) *Process {
	f.t.Helper()
	return spawn(f.t, cmd, f.Host, f.Cgroup)
}

// Run runs a program as the function, and returns its standard output. The
// program must succeed.
func (f *Function) Run(name string, args ...string) string {
	f.t.Helper()
	return f.Spawn(exec.Command(name, args...)).Success()
}

// Dial connects over TCP to a numeric address. The connection has Patience as
// its deadline, and is closed when the test ends.
func (f *Function) Dial(address string, options ...DialOption) *net.TCPConn {
	f.t.Helper()
	conn, err := f.TryDial(Context(f.t), "tcp", address, options...)
	Check(f.t, err)
	f.t.Cleanup(func() { _ = conn.Close() })
	Check(f.t, conn.SetDeadline(time.Now().Add(Patience)))
	return conn.(*net.TCPConn)
}

// TryDial connects over "tcp" or "udp" to a numeric address. Its error wraps
// the errno of connect, or that of ctx.
func (f *Function) TryDial(ctx context.Context, network, address string, options ...DialOption) (net.Conn, error) {
	file, err := f.Connect(network, address, options...)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if err := awaitConnected(ctx, file); err != nil {
		return nil, &net.OpError{Op: "dial " + address, Net: network, Err: err}
	}
	return net.FileConn(file)
}

// DialContext is TryDial in the form that transports take.
func (f *Function) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return f.TryDial(ctx, network, address)
}

// Listen listens for TCP as the function, on all of its host's addresses.
func (f *Function) Listen(port int) net.Listener {
	f.t.Helper()
	return f.ListenOn(Addr(netip.IPv6Unspecified(), port))
}

// ListenOn listens for TCP as the function, on one numeric address.
func (f *Function) ListenOn(address string) net.Listener {
	f.t.Helper()
	file, err := f.puppet.open(order{Listen: true, Addr: netip.MustParseAddrPort(address)})
	Check(f.t, err)
	defer file.Close()
	listener, err := net.FileListener(file)
	Check(f.t, err)
	f.t.Cleanup(func() { _ = listener.Close() })
	return listener
}

// Serve is [Host.Serve] on sockets that belong to the function.
func (f *Function) Serve(port int, handler http.Handler) *Server {
	f.t.Helper()
	return f.Host.serve(f.Listen(port), handler)
}

// Client returns a new keep-alive client that connects as the function. Its
// Transport is an *http.Transport.
func (f *Function) Client(options ...DialOption) *http.Client {
	client := f.client(options)
	f.t.Cleanup(client.CloseIdleConnections)
	return client
}

func (f *Function) client(options []DialOption) *http.Client {
	return &http.Client{Timeout: Patience, Transport: &http.Transport{
		DisableCompression:  true,
		MaxIdleConnsPerHost: 64,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			return f.TryDial(ctx, network, address, options...)
		},
	}}
}

// Get makes one request as the function, on a new connection.
func (f *Function) Get(url string, trace Trace, options ...DialOption) Reply {
	f.t.Helper()
	reply, err := f.TryGet(url, trace, options...)
	Check(f.t, err)
	return reply
}

// TryGet is Get for a request that may fail.
func (f *Function) TryGet(url string, trace Trace, options ...DialOption) (Reply, error) {
	client := f.client(options)
	client.Transport.(*http.Transport).DisableKeepAlives = true
	return Fetch(client, url, trace)
}

// Admitted makes count requests with Get, each of which must end in 200 or 429,
// and returns how many ended in 200.
func (f *Function) Admitted(count int, url string, trace Trace, options ...DialOption) (admitted int) {
	f.t.Helper()
	for range count {
		switch reply := f.Get(url, trace, options...); reply.Status {
		case http.StatusOK:
			admitted++
		case http.StatusTooManyRequests:
		default:
			f.t.Fatalf("GET %s: %d %s", url, reply.Status, reply.Body)
		}
	}
	return admitted
}

// Reply is an HTTP response that has been read whole.
type Reply struct {
	Status int
	Header http.Header
	Body   string
}

// Fetch makes one GET request with a client.
func Fetch(client *http.Client, url string, trace Trace) (Reply, error) {
	request, err := http.NewRequest(http.MethodGet, url, nil)
	if err != nil {
		return Reply{}, err
	}
	if trace != Untraced {
		request.Header.Set("traceparent", trace.Parent())
	}
	response, err := client.Do(request)
	if err != nil {
		return Reply{}, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return Reply{response.StatusCode, response.Header, string(body)}, err
}
