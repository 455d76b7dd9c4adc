package rig

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"egress-guard/userspace/linux/cgroups"
)

// State is what a program could change in a host, one fact a line.
type State []string

// Changes returns the facts that differ in now, marked with + and -.
func (s State) Changes(now State) string {
	count := map[string]int{}
	for _, fact := range s {
		count[fact]--
	}
	for _, fact := range now {
		count[fact]++
	}
	var lines []string
	for fact, n := range count {
		if n != 0 {
			lines = append(lines, fmt.Sprintf("\n%+d %s", n, fact))
		}
	}
	slices.Sort(lines)
	return strings.Join(lines, "")
}

func (s *State) add(format string, args ...any) { *s = append(*s, fmt.Sprintf(format, args...)) }

// State is [Host.State], with the programs on the node's cgroups, and its pins.
func (n *Node) State() State {
	n.t.Helper()
	s := n.Host.State()
	Check(n.t, cgroups.Walk(string(n.Cgroup), func(dir string, _ uint64) error { return s.addCgroup(dir) }))
	var stat unix.Statfs_t
	if unix.Statfs(filepath.Join(n.StateDir, "bpf"), &stat) == nil && stat.Type == unix.BPF_FS_MAGIC {
		s.add("bpffs in the state directory")
	}
	return s
}

func (s *State) addCgroup(dir string) error {
	cgroup, err := os.Open(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer cgroup.Close()
	for _, hook := range []ebpf.AttachType{
		ebpf.AttachCGroupInetIngress, ebpf.AttachCGroupInetEgress, ebpf.AttachCGroupInetSockCreate,
		ebpf.AttachCgroupInetSockRelease, ebpf.AttachCGroupSockOps, ebpf.AttachCGroupInet4Connect,
		ebpf.AttachCGroupInet6Connect, ebpf.AttachCGroupUDP4Sendmsg, ebpf.AttachCGroupUDP6Sendmsg,
	} {
		err = errors.Join(err, s.addPrograms(dir, int(cgroup.Fd()), hook))
	}
	return err
}

// State reads the host's links, qdiscs, filters, eBPF programs, rules, routes,
// nftables and sysctls.
func (h *Host) State() State {
	h.t.Helper()
	var s State
	Check(h.t, h.Do(func() error {
		return errors.Join(
			s.addLinks(h.Netlink), s.addRouting(h.Netlink), s.addNftables(), s.addSysctls(),
			s.addPrograms("namespace", h.FD(), ebpf.AttachSkLookup),
		)
	}))
	return s
}

// QueryPrograms is [link.QueryPrograms] for a hook that an agent may be changing. The
// library counts the programs and then lists them, and fails if one has come in between.
func QueryPrograms(target int, hook ebpf.AttachType) (*link.QueryResult, error) {
	for {
		result, err := link.QueryPrograms(link.QueryOptions{Target: target, Attach: hook})
		if !errors.Is(err, unix.ENOSPC) {
			return result, err
		}
	}
}

func (s *State) addPrograms(where string, target int, hook ebpf.AttachType) error {
	result, err := QueryPrograms(target, hook)
	if err != nil {
		return fmt.Errorf("programs at %s of %s: %w", hook, where, err)
	}
	for _, program := range result.Programs {
		s.add("program %d at %s of %s", program.ID, hook, where)
	}
	return nil
}

func (s *State) addLinks(nl *netlink.Handle) error {
	links, err := nl.LinkList()
	if err != nil {
		return err
	}
	for _, l := range links {
		name := l.Attrs().Name
		s.add("link %s mtu %d %s", name, l.Attrs().MTU, l.Attrs().Flags)
		qdiscs, err := nl.QdiscList(l)
		if err != nil {
			return err
		}
		for _, qdisc := range qdiscs {
			s.add("qdisc %s on %s", qdisc.Type(), name)
		}
		for parent, hook := range map[uint32]ebpf.AttachType{
			netlink.HANDLE_MIN_INGRESS: ebpf.AttachTCXIngress,
			netlink.HANDLE_MIN_EGRESS:  ebpf.AttachTCXEgress,
		} {
			filters, err := nl.FilterList(l, parent)
			if err != nil {
				return err
			}
			for _, filter := range filters {
				s.add("filter %s %v on %s", filter.Type(), filter.Attrs(), name)
				if f, ok := filter.(*netlink.BpfFilter); ok {
					s.add("program %d in a filter on %s", f.Id, name)
				}
			}
			// EINVAL: this kernel has no TCX.
			if err := s.addPrograms(name, l.Attrs().Index, hook); err != nil && !errors.Is(err, unix.EINVAL) {
				return err
			}
		}
	}
	return nil
}

func (s *State) addRouting(nl *netlink.Handle) error {
	for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
		rules, err := nl.RuleList(family)
		if err != nil {
			return err
		}
		for _, rule := range rules {
			s.add("rule of family %d: %v mark %#x", family, rule, rule.Mark)
		}
		routes, err := nl.RouteListFiltered(family, &netlink.Route{}, netlink.RT_FILTER_TABLE)
		if err != nil {
			return err
		}
		for _, route := range routes {
			if !comesLate(route) {
				s.add("route %v", route)
			}
		}
	}
	return nil
}

// comesLate tells the routes that the kernel adds by itself, some time after a
// link comes up.
func comesLate(route netlink.Route) bool {
	if route.Family == unix.AF_INET6 && route.Table == unix.RT_TABLE_LOCAL && route.Protocol == unix.RTPROT_KERNEL {
		return true
	}
	return route.Dst != nil && (route.Dst.IP.IsLinkLocalUnicast() || route.Dst.IP.IsMulticast())
}

func (s *State) addNftables() error {
	var conn nftables.Conn
	tables, err := conn.ListTables()
	if err != nil {
		return err
	}
	for _, table := range tables {
		s.add("nftables table %s", table.Name)
	}
	chains, err := conn.ListChains()
	if err != nil {
		return err
	}
	for _, chain := range chains {
		rules, err := conn.GetRules(chain.Table, chain)
		if err != nil && !errors.Is(err, unix.ENOENT) { // deleted since it was listed
			return err
		}
		s.add("nftables chain %s/%s with %d rules", chain.Table.Name, chain.Name, len(rules))
	}
	return nil
}

func (s *State) addSysctls() error {
	read := func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.Name() == "neigh":
			return fs.SkipDir
		case entry.Name() == "tcp_fastopen_key": // made on first use
			return nil
		}
		// Directories and a few settings cannot be read.
		if value, err := os.ReadFile(path); err == nil {
			s.add("%s = %s", path, strings.TrimSpace(string(value)))
		}
		return nil
	}
	return errors.Join(filepath.WalkDir("/proc/sys/net/ipv4", read), filepath.WalkDir("/proc/sys/net/ipv6", read))
}

// Links returns how many interfaces the host has. A container's veth leaves its
// node only once nothing keeps the container's namespace alive.
func (h *Host) Links() int {
	h.t.Helper()
	for {
		links, err := h.Netlink.LinkList()
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			Check(h.t, err)
			return len(links)
		}
	}
}

// MapEntries returns how many entries there are in the hash tables and tries
// that the process holds.
func (p *Process) MapEntries() (entries int) {
	p.t.Helper()
	for _, id := range p.Maps() {
		m, err := ebpf.NewMapFromID(id)
		if errors.Is(err, os.ErrNotExist) {
			continue
		}
		Check(p.t, err)
		if slices.Contains([]ebpf.MapType{ebpf.Hash, ebpf.PerCPUHash, ebpf.LRUHash, ebpf.LPMTrie, ebpf.SockHash}, m.Type()) {
			entries += countKeys(m)
		}
		Check(p.t, m.Close())
	}
	return entries
}

// Maps returns the eBPF maps that the process holds.
func (p *Process) Maps() []ebpf.MapID { p.t.Helper(); return heldIDs[ebpf.MapID](p, "map_id") }

// Programs returns the eBPF programs that the process holds, itself or through a link.
func (p *Process) Programs() []ebpf.ProgramID {
	p.t.Helper()
	return heldIDs[ebpf.ProgramID](p, "prog_id")
}

// ProgramInfos returns what the kernel tells of each of the Programs.
func (p *Process) ProgramInfos() (infos []*ebpf.ProgramInfo) {
	p.t.Helper()
	for _, id := range p.Programs() {
		program, err := ebpf.NewProgramFromID(id)
		Check(p.t, err)
		info, err := program.Info()
		Check(p.t, errors.Join(err, program.Close()))
		infos = append(infos, info)
	}
	return infos
}

// heldIDs returns the values of one field of the process's descriptors.
func heldIDs[ID ~uint32](p *Process, field string) (ids []ID) {
	p.t.Helper()
	files, err := filepath.Glob(fmt.Sprintf("/proc/%d/fdinfo/*", p.PID))
	Check(p.t, err)
	for _, file := range files {
		info, _ := os.ReadFile(file) // it may have been closed since
		_, rest, _ := strings.Cut(string(info), "\n"+field+":")
		var id ID
		if _, err := fmt.Sscan(rest, &id); err == nil && !slices.Contains(ids, id) {
			ids = append(ids, id)
		}
	}
	if len(ids) == 0 {
		p.t.Fatalf("no descriptor of process %d has a %s", p.PID, field)
	}
	return ids
}

// TCPCounter returns one of the host's TcpExt counters, such as TCPSynRetrans.
func (h *Host) TCPCounter(name string) (value int) {
	h.t.Helper()
	var text []byte
	Check(h.t, h.Do(func() (err error) {
		text, err = os.ReadFile("/proc/thread-self/net/netstat")
		return err
	}))
	lines := strings.Split(string(text), "\n")
	column := slices.Index(strings.Fields(lines[0]), name)
	if column < 0 {
		h.t.Fatalf("the kernel has no counter %s", name)
	}
	_, err := fmt.Sscan(strings.Fields(lines[1])[column], &value)
	Check(h.t, err)
	return value
}
