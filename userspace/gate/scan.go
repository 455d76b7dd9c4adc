package gate

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/userspace/functions"
	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/linux/netns"
)

const (
	scanInterval = time.Second
	// orphanTimeout is how long a connection that the function has closed may
	// keep alive a namespace that the function has left.
	orphanTimeout = 30 * time.Second
)

// Function is a function of the roster, and where a scan found it.
type Function struct {
	functions.Function
	// Namespaces are those of the function that the agent holds, by inode.
	Namespaces []Namespace

	// processes has one process for the inode of each namespace, held or not.
	processes map[uint64]int
}

// Namespace is a network namespace in which a function has a process.
type Namespace struct {
	Inode uint64 `json:"inode"`
	// Interfaces are those with the TC program, such as "eth0 (tcx)".
	Interfaces []string `json:"interfaces"`
	Error      string   `json:"error,omitempty"`
}

// Follow scans until ctx ends, prepares the new namespaces that it finds, and
// reports each result.
func (s *Steerer) Follow(ctx context.Context, report func([]Function)) {
	for {
		start := time.Now()
		report(s.scanAndPrepare())
		// A large node is scanned less often: no call depends on it.
		pause := min(max(scanInterval, 100*time.Since(start)), 5*scanInterval)
		if s.namespaces.owned.Load() {
			s.closeOrphans(s.namespaces.tidy(start))
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// Scan finds the namespaces that functions run in now, and changes nothing. A
// namespace that is too new to be prepared is left out. It is guarded all the
// same, because its first SYN waits until it is prepared.
func (s *Steerer) Scan() []Function {
	found := locate(s.Roster.Functions(), s.Datapath.OwnCgroup())
	s.namespaces.describe(found)
	return found
}

func (s *Steerer) scanAndPrepare() []Function {
	found := locate(s.Roster.Functions(), s.Datapath.OwnCgroup())
	s.namespaces.visit(found)
	s.namespaces.describe(found)
	return found
}

// locate finds the namespaces of each function's processes.
func locate(all []functions.Function, agentCgroup uint64) []Function {
	found := make([]Function, len(all))
	for i, function := range all {
		f := &found[i]
		f.Function, f.processes = function, map[uint64]int{}
		f.Problems = slices.Clone(f.Problems) // others may be reading the original
		for _, member := range f.Members {
			pids, err := cgroups.Processes(member.Dir)
			switch {
			case err != nil:
				f.Problems = append(f.Problems, err.Error())
			case member.ID == agentCgroup && (member.Top || len(pids) > 1):
				f.Problems = append(f.Problems, fmt.Sprintf("cgroup %s is the agent's own, which is never steered", member.Path))
			case slices.Contains(pids, 0):
				f.Problems = append(f.Problems, fmt.Sprintf("the processes of cgroup %s are not visible; "+
					"the agent must run in the host's PID namespace", member.Path))
			}
			for _, pid := range pids {
				if inode, err := netns.InodeAt(netns.Path(pid)); err == nil && f.processes[inode] == 0 {
					f.processes[inode] = pid
				}
			}
		}
	}
	return found
}

// processesOf returns one process for the inode of each of the functions' namespaces.
func processesOf(found []Function) map[uint64]int {
	processes := map[uint64]int{}
	for _, f := range found {
		maps.Copy(processes, f.processes)
	}
	return processes
}

// describe adds to each function what is attached in its namespaces, and what
// has failed there.
func (m *namespaces) describe(found []Function) {
	reports, failures := m.report()
	for i := range found {
		f := &found[i]
		for _, inode := range slices.Sorted(maps.Keys(f.processes)) {
			report, held := reports[inode]
			if held {
				f.Namespaces = append(f.Namespaces, report)
			}
			if report.Error != "" {
				f.Problems = append(f.Problems, fmt.Sprintf("network namespace %d: %s", inode, report.Error))
			}
		}
		if err := failures[f.Name]; err != nil && len(f.Problems) == 0 {
			f.Problems = append(f.Problems, err.Error())
		}
	}
}

// visit notes that the functions' namespaces are in use, and prepares the new ones.
func (m *namespaces) visit(found []Function) {
	process := processesOf(found)
	m.mu.Lock()
	for _, n := range m.all {
		if _, ok := process[n.inode]; ok {
			n.used = time.Now()
			if n.failure == nil || time.Since(n.failure.at) < retryInterval {
				delete(process, n.inode)
			}
		}
	}
	m.mu.Unlock()

	var preparing sync.WaitGroup
	for _, pid := range process {
		preparing.Go(func() {
			ns, err := netns.Open(netns.Path(pid))
			if err != nil {
				return // it has ended
			}
			inode := ns.Inode()
			n, err := m.adopt(ns)
			if err != nil {
				m.Logger.Warn("cannot steer in a network namespace", "namespace", inode, "error", err)
				return
			}
			m.mu.Lock()
			failed := n.failure != nil
			m.mu.Unlock()
			if failed { // otherwise an interface that no function uses could fail it
				m.setFailure(n, "", n.hooks.Repair())
			}
			m.release(n)
		})
	}
	preparing.Wait()
}

// report describes the namespaces by inode, and their failures by function.
func (m *namespaces) report() (map[uint64]Namespace, map[string]error) {
	reports, failures := map[uint64]Namespace{}, map[string]error{}
	for _, n := range m.list() {
		report := Namespace{Interfaces: []string{}}
		var err error
		if hooks := n.prepared(); hooks != nil {
			report.Interfaces, err = append(report.Interfaces, hooks.Interfaces()...), hooks.Err()
		} else {
			err = errors.New("not prepared yet")
		}
		m.mu.Lock()
		if report.Inode = n.inode; n.failure != nil {
			err, failures[n.failure.function] = n.failure.err, n.failure.err
		}
		m.mu.Unlock()
		if err != nil {
			report.Error = err.Error()
		}
		reports[report.Inode] = report
	}
	return reports, failures
}

// tidy lets go of the namespaces that the scan begun then did not find in use,
// and returns those that only connections have kept for a long time.
func (m *namespaces) tidy(scanned time.Time) (deserted []*namespace) {
	var retiring sync.WaitGroup
	for _, n := range m.list() {
		unwanted := func() bool {
			if n.failure != nil && n.inode == 0 { // no scan can find it
				return n.users == 0 && scanned.Sub(n.failure.at) > retryInterval
			}
			return n.users == 0 && scanned.Sub(n.used) > linger
		}
		m.mu.Lock()
		retire := unwanted()
		if n != m.home && scanned.Sub(n.used) > orphanTimeout {
			deserted = append(deserted, n)
		}
		m.mu.Unlock()
		if retire {
			retiring.Go(func() { m.retire(n, unwanted) })
		} else if hooks := n.prepared(); hooks != nil && hooks.Err() != nil {
			m.scheduleRepair(n)
		}
	}
	retiring.Wait()
	return deserted
}

// closeOrphans ends the connections that outlived their container, and whose
// server never closes its side.
func (s *Steerer) closeOrphans(deserted []*namespace) {
	if len(deserted) == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for r := range s.relays {
		if !slices.Contains(deserted, r.namespace) {
			continue
		}
		raw, err := r.client.SyscallConn()
		if err != nil {
			continue
		}
		_ = control(raw, func(fd int) error {
			info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
			if err == nil && info.State != unix.BPF_TCP_ESTABLISHED {
				go r.client.Close() // Close waits for this callback
			}
			return err
		})
	}
}
