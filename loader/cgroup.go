package loader

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// cgroupHooks are those that the programs use, by the names that people know.
var cgroupHooks = map[ebpf.AttachType]string{
	ebpf.AttachCGroupInetIngress:     "ingress",
	ebpf.AttachCGroupInetEgress:      "egress",
	ebpf.AttachCGroupInet4Connect:    "connect4",
	ebpf.AttachCGroupInet6Connect:    "connect6",
	ebpf.AttachCgroupInetSockRelease: "sock_release",
}

var connectHooks = []ebpf.AttachType{ebpf.AttachCGroupInet4Connect, ebpf.AttachCGroupInet6Connect}

func attachCgroup(dir string, attach ebpf.AttachType, program *ebpf.Program) (link.Link, error) {
	if err := checkShared(dir, attach); err != nil {
		return nil, err
	}
	return link.AttachCgroup(link.CgroupOptions{Path: dir, Attach: attach, Program: program})
}

// CheckCgroupHooks names a program that keeps ours from a cgroup, if there is one.
func CheckCgroupHooks(dir string) error {
	for attach := range cgroupHooks {
		if err := checkShared(dir, attach); err != nil {
			return err
		}
	}
	return nil
}

// checkShared fails if a program holds a hook of a cgroup, or of one above it, for
// itself. The kernel would refuse ours with a bare EPERM, or run ours in its place.
func checkShared(dir string, attach ebpf.AttachType) error {
	for {
		programs, flags, err := queryCgroup(dir, attach)
		if err == nil && len(programs) > 0 && flags&unix.BPF_F_ALLOW_MULTI == 0 {
			return fmt.Errorf("program %s holds the %s hook of %s for itself; "+
				"have its owner attach it with BPF_F_ALLOW_MULTI, or detach it", programName(programs[0]), cgroupHooks[attach], dir)
		}
		if err != nil || dir == filepath.Dir(dir) {
			return nil // this is above the hierarchy, or else attaching tells what is wrong
		}
		dir = filepath.Dir(dir)
	}
}

// queryCgroup returns a cgroup's own programs in the order in which they run.
// Unlike [link.QueryPrograms], it also returns how they were attached.
func queryCgroup(dir string, attach ebpf.AttachType) (_ []ebpf.ProgramID, flags uint32, _ error) {
	cgroup, err := os.Open(dir)
	if err != nil {
		return nil, 0, err
	}
	defer cgroup.Close()

	const maxPrograms = 64 // BPF_CGROUP_MAX_PROGS
	ids := new([maxPrograms]ebpf.ProgramID)
	// The kernel may write to any field that it knows, so there is room for more.
	query := struct {
		target, attach, queryFlags, attachFlags uint32
		ids                                     *[maxPrograms]ebpf.ProgramID
		count                                   uint32
		_                                       [64]byte
	}{target: uint32(cgroup.Fd()), attach: uint32(attach), ids: ids, count: maxPrograms}
	_, _, errno := unix.Syscall(unix.SYS_BPF, unix.BPF_PROG_QUERY, uintptr(unsafe.Pointer(&query)), unsafe.Sizeof(query))
	runtime.KeepAlive(ids)
	if errno != 0 {
		return nil, 0, fmt.Errorf("list the programs of %s: %w", dir, errno)
	}
	return ids[:query.count], query.attachFlags, nil
}

// Balancers names the other programs that see each connect() at a cgroup. A socket
// load balancer, such as Cilium's or Calico's, changes the address there.
func Balancers(dir string) (names []string) {
	for _, attach := range connectHooks {
		programs, _, _ := queryCgroup(dir, attach)
		for _, id := range programs {
			if name := programName(id); !isOurs(name) {
				names = append(names, name)
			}
		}
	}
	return names
}
