package namespaces

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"egress-guard/userspace/functions"
	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/linux/netns"
	"egress-guard/userspace/linux/turns"
)

// orphanTimeout is how long a relayed connection that the function has closed may
// keep alive a namespace that the function has left.
const orphanTimeout = 30 * time.Second

// Function is a function of the roster, and where a scan found it.
type Function struct {
	functions.Function
	// Namespaces are those of the function that the agent holds, by inode.
	Namespaces []Report

	// processes has one process for the inode of each namespace, held or not.
	processes map[uint64]int
}

// Report describes a network namespace in which a function has a process.
type Report struct {
	Inode uint64
	// Interfaces are those with the TC program, such as "eth0 (tcx)".
	Interfaces []string
	Error      string
}

// Scan finds the namespaces that functions run in now, and changes nothing. A
// namespace that is too new to be prepared is left out. It is guarded all the
// same, because its first SYN waits until it is prepared.
func (s *Set) Scan(all []functions.Function) []Function {
	found := locate(all, s.Datapath.OwnCgroup())
	s.describe(found)
	return found
}

// ScanAndPrepare is Scan, but prepares the namespaces that are new.
func (s *Set) ScanAndPrepare(all []functions.Function) []Function {
	found := locate(all, s.Datapath.OwnCgroup())
	s.visit(found)
	s.describe(found)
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
			turns.Breathe()
			pids, err := cgroups.Processes(member.Dir)
			switch {
			case err != nil:
				f.Problems = append(f.Problems, err.Error())
			case member.ID == agentCgroup && (member.Top || len(pids) > 1):
				f.Problems = append(f.Problems, fmt.Sprintf("cgroup %s is the agent's own, which is never guarded", member.Path))
			case slices.Contains(pids, 0) && hidesProcesses(member.Dir):
				f.AddFault(fmt.Sprintf("the processes of cgroup %s are not visible; "+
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

// hidesProcesses takes a second look, because a process also shows as 0 at the moment it ends.
func hidesProcesses(cgroupDir string) bool {
	pids, _ := cgroups.Processes(cgroupDir)
	return slices.Contains(pids, 0)
}

// Processes returns one process for the inode of each of the functions' namespaces.
func Processes(found []Function) map[uint64]int {
	processes := map[uint64]int{}
	for _, f := range found {
		maps.Copy(processes, f.processes)
	}
	return processes
}

// describe adds to each function what is attached in its namespaces, and what
// has failed there.
func (s *Set) describe(found []Function) {
	reports, failures := s.report()
	unprepared := s.unprepared()
	for i := range found {
		f := &found[i]
		for _, inode := range slices.Sorted(maps.Keys(f.processes)) {
			report, held := reports[inode]
			if held {
				f.Namespaces = append(f.Namespaces, report)
			}
			if report.Error == "" {
				continue
			}
			problem := fmt.Sprintf("network namespace %d: %s", inode, report.Error)
			if unprepared[inode] {
				f.AddFault(problem)
			} else {
				f.Problems = append(f.Problems, problem)
			}
		}
		if err := failures[f.Name]; err != nil && len(f.Problems) == 0 {
			f.Problems = append(f.Problems, err.Error())
		}
	}
}

// unprepared returns the inodes of the namespaces that could not be prepared at all.
// Any other failure is of one interface or address family, as its owner has set that up.
func (s *Set) unprepared() map[uint64]bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	inodes := map[uint64]bool{}
	for _, n := range s.all {
		if n.failure != nil && n.sockets.Load() == nil {
			inodes[n.inode] = true
		}
	}
	return inodes
}

// visit notes that the functions' namespaces are in use, and prepares the new ones.
func (s *Set) visit(found []Function) {
	process := Processes(found)
	s.mu.Lock()
	for _, n := range s.all {
		if _, ok := process[n.inode]; ok {
			n.used = time.Now()
			if n.failure == nil || time.Since(n.failure.at) < retryInterval {
				delete(process, n.inode)
			}
		}
	}
	s.mu.Unlock()

	var preparing sync.WaitGroup
	for _, pid := range process {
		preparing.Go(func() {
			ns, err := netns.Open(netns.Path(pid))
			if err != nil {
				return // it has ended
			}
			inode := ns.Inode()
			n, err := s.adopt(ns)
			if err != nil {
				s.Logger.Warn("cannot guard a network namespace", "namespace", inode, "error", err)
				return
			}
			s.mu.Lock()
			failed := n.failure != nil
			s.mu.Unlock()
			if failed { // otherwise an interface that no function uses could fail it
				s.setFailure(n, "", n.hooks.Repair())
			}
			s.Release(n)
		})
	}
	preparing.Wait()
}

// report describes the namespaces by inode, and their failures by function.
func (s *Set) report() (map[uint64]Report, map[string]error) {
	reports, failures := map[uint64]Report{}, map[string]error{}
	for _, n := range s.list() {
		report := Report{Interfaces: []string{}}
		var err error
		if hooks := n.prepared(); hooks != nil {
			report.Interfaces, err = append(report.Interfaces, hooks.Interfaces()...), hooks.Err()
		} else {
			err = errors.New("not prepared yet")
		}
		s.mu.Lock()
		report.Inode = n.inode
		if n.failure != nil {
			err, failures[n.failure.function] = n.failure.err, n.failure.err
		}
		s.mu.Unlock()
		if err != nil {
			report.Error = err.Error()
		}
		reports[report.Inode] = report
	}
	return reports, failures
}

// Tidy lets go of the namespaces that the scan begun then did not find in use,
// and returns those that only connections have kept for a long time.
func (s *Set) Tidy(scanned time.Time) (deserted []*Namespace) {
	if !s.owned.Load() {
		return nil
	}
	var retiring sync.WaitGroup
	for _, n := range s.list() {
		unwanted := func() bool {
			if n.failure != nil && n.inode == 0 { // no scan can find it
				return n.users == 0 && scanned.Sub(n.failure.at) > retryInterval
			}
			return n.users == 0 && scanned.Sub(n.used) > linger
		}
		s.mu.Lock()
		retire := unwanted()
		if n != s.home && scanned.Sub(n.used) > orphanTimeout {
			deserted = append(deserted, n)
		}
		s.mu.Unlock()
		if retire {
			retiring.Go(func() { s.retire(n, unwanted) })
		} else if hooks := n.prepared(); hooks != nil && hooks.Damaged() {
			s.scheduleRepair(n)
		}
	}
	retiring.Wait()
	return deserted
}
