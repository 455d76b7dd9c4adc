//go:build outside

package outside

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"egress-guard/tests/rig"
)

// runcBundle writes a bundle for an unprivileged container that has the
// machine's programs, and joins a network namespace as a pod's containers do.
func runcBundle(t *testing.T, node *rig.Node, cgroup string, network *rig.Host, args ...string) string {
	t.Helper()
	type object = map[string]any
	bundle, err := os.MkdirTemp(node.Dir, "bundle-")
	rig.Check(t, err)
	rig.Check(t, os.Mkdir(filepath.Join(bundle, "rootfs"), 0o755))
	mounts := []object{
		{"destination": "/proc", "type": "proc", "source": "proc"},
		{"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": []string{"mode=755"}},
	}
	for _, dir := range []string{"/usr", "/lib", "/lib64"} {
		if _, err := os.Stat(dir); err == nil {
			mounts = append(mounts, object{"destination": dir, "type": "bind", "source": dir, "options": []string{"bind", "ro"}})
		}
	}
	config, err := json.Marshal(object{
		"ociVersion": "1.0.2",
		"root":       object{"path": "rootfs", "readonly": true},
		"mounts":     mounts,
		"process": object{
			"args": args, "cwd": "/", "env": []string{"PATH=/usr/bin"},
			"user": object{"uid": 65534, "gid": 65534}, "noNewPrivileges": true,
		},
		"linux": object{
			"cgroupsPath": cgroup,
			"namespaces": []object{
				{"type": "pid"}, {"type": "mount"}, {"type": "ipc"}, {"type": "uts"}, {"type": "cgroup"},
				{"type": "network", "path": fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), network.FD())},
			},
		},
	})
	rig.Check(t, err)
	rig.Check(t, os.WriteFile(filepath.Join(bundle, "config.json"), config, 0o644))
	return bundle
}

func TestARuncContainerIsGuardedFromItsFirstCall(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("all.yaml", rig.Policy("", "/containers/*", "local: 5, global: 2"))
	node.Start()
	interfaces := node.Links()

	for i := range 3 {
		name := fmt.Sprint("c", i)
		pod := node.Container("/pause")
		bundle := runcBundle(t, node, "/containers/"+name, pod.Host,
			"curl", "--silent", "--show-error", "--fail", "--write-out", " %{http_code}\n", api.URL+"/[1-3]")
		// In a mount namespace of its own, runc takes the node's cgroup for the machine's root.
		runc := exec.Command("sh", "-ec", `mount --bind "$0" /sys/fs/cgroup; exec runc "$@"`, string(node.Cgroup),
			"--root", filepath.Join(node.Dir, "runc"), "run", "--bundle", bundle, name)
		runc.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}

		result := node.Spawn(runc).Wait()

		rig.Equal(t, "what curl saw", result.Stdout, fmt.Sprintf("%[1]s 200\n%[1]s 200\n 429\n", pod.Host.IP))
		pod.Remove()
	}
	rig.Equal(t, "requests upstream", api.Requests(), 3*2)
	rig.Await(t, "interfaces", node.Links, interfaces)
}
