package demo

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"time"

	"egress-guard/userspace/cli/sandbox"
)

// patience bounds each step, generously enough for an emulated machine.
const patience = 3 * time.Minute

// stage is the demo's small world: a node for the agent, two containers
// with a cable between them, and a gateway.
type stage struct {
	box       *sandbox.Sandbox
	hosts     []*sandbox.Host
	functions [2]function
	gateway   *http.Server
	processes sync.WaitGroup
}

type function struct {
	name string
	addr netip.AddrPort
	// gateway is where the function reaches the gateway.
	gateway netip.AddrPort
	host    *sandbox.Host
	pid     int
}

func (f function) cgroup() string { return "/functions/" + f.name }

func (f function) end() sandbox.End {
	return sandbox.End{Host: f.host, Interface: "eth0", Addrs: []netip.Prefix{netip.PrefixFrom(f.addr.Addr(), 24)}}
}

func newStage() (*stage, error) {
	box, err := sandbox.New("demo", "/proc/self/exe")
	if err != nil {
		return nil, err
	}
	return &stage{box: box, functions: [2]function{
		{name: "checkout", addr: netip.MustParseAddrPort("10.0.0.1:80")},
		{name: "inventory", addr: netip.MustParseAddrPort("10.0.0.2:80")},
	}}, nil
}

func (s *stage) close() error {
	if s.gateway != nil {
		_ = s.gateway.Close() // its host is about to go in any case
	}
	if err := s.box.Close(); err != nil {
		return err
	}
	s.processes.Wait()
	var errs []error
	for _, host := range s.hosts {
		errs = append(errs, host.Close())
	}
	return errors.Join(errs...)
}

func (s *stage) newHost() (*sandbox.Host, error) {
	host, err := sandbox.NewHost()
	if err == nil {
		s.hosts = append(s.hosts, host)
	}
	return host, err
}

// start runs this program again, and returns a channel that closes when it exits.
func (s *stage) start(cmd *exec.Cmd, host *sandbox.Host, cgroupPath string) (<-chan struct{}, error) {
	cgroup, err := s.box.Cgroup.Make(cgroupPath)
	if err != nil {
		return nil, err
	}
	if cmd.Path, err = os.Executable(); err != nil {
		return nil, err
	}
	cmd.Args = append([]string{"egress-guard"}, cmd.Args...)
	cmd.Env = []string{} // the user's EGRESS_GUARD_ settings are for their real agent
	if err := sandbox.Start(cmd, host, cgroup); err != nil {
		return nil, err
	}
	exited := make(chan struct{})
	s.processes.Go(func() {
		_ = cmd.Wait()
		close(exited)
	})
	return exited, nil
}

func (s *stage) startFunctions() (err error) {
	a, b := &s.functions[0], &s.functions[1]
	if a.host, err = s.newHost(); err != nil {
		return err
	}
	if b.host, err = s.newHost(); err != nil {
		return err
	}
	if err := sandbox.Connect(a.end(), b.end()); err != nil {
		return err
	}
	if err := s.startGateway(); err != nil {
		return fmt.Errorf("start the gateway: %w", err)
	}
	return errors.Join(s.startFunction(a, b), s.startFunction(b, a))
}

// startFunction returns once the function listens. The function must open the
// listener itself: what arrives at a socket of another cgroup is not read.
func (s *stage) startFunction(f, peer *function) error {
	listening, signal, err := os.Pipe()
	if err != nil {
		return err
	}
	defer listening.Close()
	cmd := &exec.Cmd{
		Args:       []string{"demo", "function", f.name, peer.name, peer.addr.String(), f.gateway.String(), s.rootsPath()},
		ExtraFiles: []*os.File{signal},
	}
	_, err = s.start(cmd, f.host, f.cgroup())
	if err = errors.Join(err, signal.Close()); err == nil {
		_, err = listening.Read(make([]byte, 1))
	}
	if err != nil {
		return fmt.Errorf("start %s: %w", f.name, err)
	}
	f.pid = cmd.Process.Pid
	return nil
}

// startAgent returns once the policy is in force.
func (s *stage) startAgent(ctx context.Context, policy string) error {
	const metricsAddr = "127.0.0.1:9464"
	policies := filepath.Join(s.box.Dir, "policies")
	if err := errors.Join(
		os.Mkdir(policies, 0o700),
		os.WriteFile(filepath.Join(policies, "functions.yaml"), []byte(policy), 0o600),
	); err != nil {
		return err
	}
	log, err := os.Create(s.logPath())
	if err != nil {
		return err
	}
	defer log.Close()
	node, err := s.newHost()
	if err != nil {
		return err
	}
	exited, err := s.start(&exec.Cmd{Stderr: log, Args: []string{
		"run",
		"--stall-timeout", "1m", // the counts that it shows must be exact on a starved machine too
		"--policy-dir", policies,
		"--state-dir", filepath.Join(s.box.Dir, "state"),
		"--cgroup-root", string(s.box.Cgroup),
		"--metrics-addr", metricsAddr,
	}}, node, "/egress-guard")
	if err != nil {
		return fmt.Errorf("start the agent: %w", err)
	}

	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for !isReady(ctx, node, metricsAddr) {
		select {
		case <-exited:
			return fmt.Errorf("the agent did not start:\n%s", s.agentLog())
		case <-ctx.Done():
			return fmt.Errorf("the agent did not become ready:\n%s", s.agentLog())
		case <-time.After(20 * time.Millisecond):
		}
	}
	return nil
}

func isReady(ctx context.Context, node *sandbox.Host, metricsAddr string) bool {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+metricsAddr+"/readyz", nil)
	if err != nil {
		return false
	}
	response, err := clientOn(node).Do(request)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == http.StatusOK
}

func (s *stage) logPath() string { return filepath.Join(s.box.Dir, "agent.log") }

func (s *stage) agentLog() string {
	text, err := os.ReadFile(s.logPath())
	if err != nil {
		return err.Error()
	}
	return string(text)
}

// visit sends the first function one request on a new trace, as a user would.
// The functions then call each other by scheme.
func (s *stage) visit(ctx context.Context, scheme string) (loop, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var id [24]byte
	_, _ = rand.Read(id[:]) // never fails
	first := s.functions[0]
	answer, err := get(ctx, clientOn(first.host), "http://"+first.addr.String()+"/?scheme="+scheme, fmt.Sprintf("00-%x-%x-01", id[:16], id[16:]))
	if err != nil {
		return nil, fmt.Errorf("call %s: %w", first.name, err)
	}
	if len(answer.Calls) == 0 {
		return nil, fmt.Errorf("%s answered %d, and called nothing", first.name, answer.status)
	}
	return answer.Calls, nil
}

func clientOn(host *sandbox.Host) *http.Client {
	return &http.Client{Transport: &http.Transport{DialContext: host.DialContext, DisableKeepAlives: true}}
}
