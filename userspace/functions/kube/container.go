package kube

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"

	"egress-guard/userspace/linux/cgroups"
)

// identity is what a container's processes show of it.
type identity struct {
	name    string
	sandbox bool // it only holds the pod's namespaces, and has no name
}

// identify names the container whose cgroup is dir. The kubelet mounts a file
// from pods/UID/containers/NAME/ into every container, as its termination log,
// whatever the runtime and before the container's command runs. starting is set
// while the runtime is still setting the container up.
func identify(procDir, dir, uid string) (id identity, starting bool) {
	pids, exists := processes(dir)
	starting = exists
	for _, pid := range pids {
		if name := nameFromMounts(filepath.Join(procDir, pid, "mountinfo"), uid); name != "" {
			return identity{name: name}, false
		}
		comm, err := os.ReadFile(filepath.Join(procDir, pid, "comm"))
		switch command := strings.TrimSpace(string(comm)); {
		case command == "pause":
			id.sandbox = len(pids) == 1
			starting = false
		case err == nil && !isRuntime(procDir, pid, command):
			starting = false
		}
	}
	if id.sandbox {
		// The mounts were read first, perhaps before they were all made.
		if name := nameFromMounts(filepath.Join(procDir, pids[0], "mountinfo"), uid); name != "" {
			return identity{name: name}, false
		}
	}
	return id, starting
}

// isRuntime reports whether a process is runc or crun. Each begins by running a sealed
// copy of itself, under a command such as "exe" or "6", but keeps its arguments.
func isRuntime(procDir, pid, command string) bool {
	args, _ := os.ReadFile(filepath.Join(procDir, pid, "cmdline")) // the process may have exited since
	program, _, _ := strings.Cut(string(args), "\x00")
	return strings.HasPrefix(command, "runc") || slices.Contains([]string{"runc", "crun"}, filepath.Base(program))
}

// processes lists the processes in a cgroup and below it, where crun puts them.
func processes(dir string) (pids []string, exists bool) {
	err := cgroups.Walk(dir, func(dir string, _ uint64) error {
		exists = true
		own, err := cgroups.WholeProcesses(dir)
		for _, pid := range own {
			pids = append(pids, strconv.Itoa(pid))
		}
		return err
	})
	return pids, exists && err == nil
}

func nameFromMounts(file, uid string) string {
	f, err := os.Open(file)
	if err != nil {
		return ""
	}
	defer f.Close()
	mounts, _ := mountinfo.GetMountsFromReader(f, nil) // the process may have exited since
	for _, mount := range mounts {
		if _, rest, ok := strings.Cut(mount.Root, "/"+uid+"/containers/"); ok {
			name, _, _ := strings.Cut(rest, "/")
			return name
		}
	}
	return ""
}
