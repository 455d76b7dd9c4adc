package gate

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/loader"
	"egress-guard/userspace/gate/namespaces"
	"egress-guard/userspace/linux/sockets"
	"egress-guard/userspace/linux/turns"
)

// blindLinger is how long a closed relay is kept if its sockets cannot be looked up.
const blindLinger = 2 * time.Minute

// relay is a connection that has been taken over.
type relay struct {
	loader.Relay
	function         string
	namespace        *namespaces.Namespace
	client, upstream *net.TCPConn

	connected bool      // the kernel knows it; belongs to relays.mu
	closed    time.Time // when its sockets were closed
}

// relays keeps each relay in the kernel for as long as its sockets need it. That is
// longer than the proxy has them: a closed socket still sends what was written to it.
type relays struct {
	datapath   *loader.Datapath
	namespaces *namespaces.Set
	quota      *quota
	serving    sync.WaitGroup

	reaping sync.Mutex // held throughout reap

	mu      sync.Mutex
	all     map[uint64]*relay // by the function's socket, until reaped
	closing []*relay
}

func newRelays(datapath *loader.Datapath, set *namespaces.Set) (*relays, error) {
	quota, err := newQuota()
	return &relays{datapath: datapath, namespaces: set, quota: quota, all: map[uint64]*relay{}}, err
}

// begin returns a relay that has no sockets yet, and must be ended.
func (rs *relays) begin(function string, socket, netns uint64) (*relay, error) {
	if !rs.quota.take(function) {
		return nil, errNoDescriptors
	}
	n := rs.namespaces.Hold(netns)
	if n == nil {
		rs.quota.giveBack(function)
		return nil, errors.New("its network namespace has been let go")
	}
	return &relay{Relay: loader.Relay{Socket: socket, Netns: netns}, function: function, namespace: n}, nil
}

// connect tells the kernel of a relay that has its sockets.
func (rs *relays) connect(r *relay) error {
	rs.mu.Lock()
	rs.all[r.Socket], r.connected = r, true
	rs.mu.Unlock()
	return rs.datapath.AddRelay(&r.Relay)
}

// end resets the sockets that are still open. reap removes the relay from the kernel later.
func (rs *relays) end(r *relay) {
	for _, conn := range []*net.TCPConn{r.client, r.upstream} {
		if conn != nil {
			_ = conn.Close() // if the proxy was given them, it has closed them already
		}
	}
	rs.quota.giveBack(r.function)

	rs.mu.Lock()
	defer rs.mu.Unlock()
	r.closed = time.Now()
	if r.connected {
		rs.closing = append(rs.closing, r)
	} else {
		rs.namespaces.Release(r.namespace)
	}
}

// adoptLeftovers takes over the relays of agents that have exited, so that reap removes
// them.
func (rs *relays) adoptLeftovers() error {
	rs.reaping.Lock() // or one of ours could be listed, then reaped, and taken for another's
	defer rs.reaping.Unlock()
	listed, err := rs.datapath.Relays()
	errs := []error{err}
	for _, left := range listed {
		rs.mu.Lock()
		ours := rs.all[left.Socket] != nil
		rs.mu.Unlock()
		if ours {
			continue
		}
		n := rs.namespaces.Hold(left.Netns)
		if n == nil {
			errs = append(errs, rs.datapath.RemoveRelay(left))
			continue
		}
		r := &relay{Relay: *left, namespace: n, closed: time.Now()}
		rs.mu.Lock()
		rs.all[r.Socket], rs.closing = r, append(rs.closing, r)
		rs.mu.Unlock()
	}
	return errors.Join(errs...)
}

// reap removes the closed relays whose sockets expect no more packets. It reports
// whether one of the others still has something to send.
func (rs *relays) reap() (sending bool, err error) {
	rs.reaping.Lock()
	defer rs.reaping.Unlock()
	rs.mu.Lock()
	byNamespace := map[*namespaces.Namespace][]*relay{}
	for _, r := range rs.closing {
		byNamespace[r.namespace] = append(byNamespace[r.namespace], r)
	}
	rs.closing = nil
	rs.mu.Unlock()

	var errs []error
	for n, closed := range byNamespace {
		for i, states := range socketStates(n, closed) {
			turns.Breathe()
			r := closed[i]
			sending = sending || states&sockets.Sending != 0
			finished := states&^sockets.Finished == 0 && (states != 0 || time.Since(r.closed) > blindLinger)
			if finished {
				errs = append(errs, rs.datapath.RemoveRelay(&r.Relay))
				rs.namespaces.Release(n)
			}
			rs.mu.Lock()
			if finished {
				delete(rs.all, r.Socket)
			} else {
				rs.closing = append(rs.closing, r)
			}
			rs.mu.Unlock()
		}
	}
	return sending, errors.Join(errs...)
}

// socketStates returns the states of each relay's two sockets, or none if it cannot tell.
func socketStates(n *namespaces.Namespace, relays []*relay) []sockets.State {
	states := make([]sockets.State, len(relays))
	var finder *sockets.Finder
	if n.Handle().Do(func() (err error) { finder, err = sockets.NewFinder(); return err }) != nil {
		return states
	}
	defer finder.Close()
	for i, r := range relays {
		turns.Breathe()
		client, err1 := finder.State(r.Client.Src, r.Client.Dst)
		upstream, err2 := finder.State(r.Upstream.Src, r.Upstream.Dst)
		if err1 == nil && err2 == nil {
			states[i] = client | upstream
		}
	}
	return states
}

// drain waits until the proxy has closed all sockets and those have sent all, or ctx ends.
func (rs *relays) drain(ctx context.Context) {
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		if rs.quota.idle() {
			rs.serving.Wait()
			if sending, _ := rs.reap(); !sending { // whoever clears up next removes the rest
				return
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// closeOrphans ends the connections that outlived their container, and whose
// server never closes its side.
func (rs *relays) closeOrphans(deserted []*namespaces.Namespace) {
	if len(deserted) == 0 {
		return
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for _, r := range rs.all {
		if !r.closed.IsZero() || !slices.Contains(deserted, r.namespace) {
			continue
		}
		_ = withDescriptor(r.client, func(fd int) error {
			info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
			if err == nil && info.State != unix.BPF_TCP_ESTABLISHED {
				go r.client.Close() // Close waits for this callback
			}
			return err
		})
	}
}
