package arrivals

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/linux/netns"
)

// A survey tells, from the listening sockets of a cgroup's processes, whether requests can
// reach them without being seen.
type survey struct {
	tcp  bool // a TCP listener belongs to the cgroup
	unix bool // a process listens on a Unix socket
	// A TCP listener belongs to another cgroup, as with socket activation or a process that
	// was moved. Its connections belong to that cgroup too, so they are not seen.
	inherited bool
	// A TCP listener's network namespace has accepted a connection. The kernel
	// keeps no such count for the listener itself.
	served bool
}

// surveyLife returns how long a survey is trusted. A function that does not
// listen on TCP may be starting up, and about to listen where we cannot see. It
// is surveyed as often as a hundredth of the time allows.
func surveyLife(listening bool, took time.Duration) time.Duration {
	const longest = 30 * time.Second
	if listening {
		return longest
	}
	return min(100*took, longest)
}

// takeSurvey looks at a cgroup and its descendants, but for those that skip names.
func takeSurvey(dir string, skip func(dir string) bool) (survey, error) {
	ids, pids, err := members(dir, skip)
	if err != nil {
		return survey{}, err
	}
	var result survey
	namespaces := map[uint64]*listening{}
	for _, pid := range pids {
		if err := result.addProcess(pid, ids, namespaces); err != nil && !isGone(err) {
			return survey{}, fmt.Errorf("process %d: %w", pid, err)
		}
	}
	return result, nil
}

func (s *survey) addProcess(pid int, ids map[uint64]bool, namespaces map[uint64]*listening) error {
	inodes, err := socketInodes("/proc/" + strconv.Itoa(pid))
	if err != nil {
		return err
	}
	ns, err := netns.Open(netns.Path(pid))
	if err != nil {
		return err
	}
	defer ns.Close()
	found := namespaces[ns.Inode()]
	if found == nil {
		if found, err = findListeners(ns); err != nil {
			return err
		}
		namespaces[ns.Inode()] = found
		for _, cgroup := range found.tcp {
			if ids[cgroup] {
				s.tcp, s.served = true, s.served || found.served
			}
		}
	}
	for _, inode := range inodes {
		if cgroup, ok := found.tcp[inode]; ok && !ids[cgroup] {
			s.inherited = true
		}
		s.unix = s.unix || found.unix[inode]
	}
	return nil
}

// members returns the ids of the cgroups from dir down, and their processes.
func members(top string, skip func(string) bool) (ids map[uint64]bool, pids []int, err error) {
	ids = map[uint64]bool{}
	err = cgroups.Walk(top, func(dir string, id uint64) error {
		if dir != top && skip(dir) {
			return fs.SkipDir
		}
		own, err := cgroups.WholeProcesses(dir)
		ids[id], pids = true, append(pids, own...)
		return err
	})
	return ids, pids, err
}

func socketInodes(proc string) ([]uint64, error) {
	fds, err := os.ReadDir(proc + "/fd")
	if err != nil {
		return nil, err
	}
	var inodes []uint64
	for _, fd := range fds {
		target, err := os.Readlink(proc + "/fd/" + fd.Name())
		if err != nil && !isGone(err) {
			return nil, err
		}
		if number, ok := strings.CutPrefix(target, "socket:["); ok {
			inode, err := strconv.ParseUint(strings.TrimSuffix(number, "]"), 10, 64)
			if err != nil {
				return nil, err
			}
			inodes = append(inodes, inode)
		}
	}
	return inodes, nil
}

// isGone reports whether a process or cgroup ended while we looked at it.
func isGone(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) || errors.Is(err, unix.ENODEV)
}
