package cgroups

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Processes returns the processes in the cgroup at dir, without its
// descendants. One in another PID namespace is 0. For a threaded cgroup it
// returns the threads.
func Processes(dir string) ([]int, error) {
	pids, err := readIDs(dir, "cgroup.procs")
	if isThreaded(err) {
		return Threads(dir)
	}
	return pids, err
}

// WholeProcesses is like Processes, but a threaded cgroup has none. An ancestor
// lists those, so a walk meets each process once.
func WholeProcesses(dir string) ([]int, error) {
	pids, err := readIDs(dir, "cgroup.procs")
	if isThreaded(err) {
		return nil, nil
	}
	return pids, err
}

// Threads is like Processes, for threads. A cgroup that is gone has none.
func Threads(dir string) ([]int, error) { return readIDs(dir, "cgroup.threads") }

func isThreaded(err error) bool { return errors.Is(err, unix.EOPNOTSUPP) }

func readIDs(dir, file string) ([]int, error) {
	text, err := os.ReadFile(filepath.Join(dir, file))
	if gone(err) {
		return nil, nil
	}
	var ids []int
	for field := range strings.FieldsSeq(string(text)) {
		if id, err := strconv.Atoi(field); err == nil {
			ids = append(ids, id)
		}
	}
	return ids, err
}

// Join moves the calling process into the cgroup at dir, making that if need be.
func Join(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0)
}
