package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"egress-guard/userspace/admin"
	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/linux/netns"
)

// statusTimeout is how long a running agent has to say where its functions are.
const statusTimeout = 30 * time.Second

// A place is a network namespace in which the agent meets other programs.
type place struct {
	name string // "" for the node
	ns   *netns.Namespace
	// trouble is what a running agent reports of it.
	trouble string
}

// locate says where something was found.
func (p place) locate(what string) string {
	if p.name == "" {
		return what
	}
	return what + " in " + p.name
}

// findPlaces opens the node's namespace and, if an agent runs, one of each
// function's. The caller closes them, also after an error.
func findPlaces(options Options) ([]place, error) {
	node, err := openNode(options)
	if err != nil {
		return nil, err
	}
	places := []place{{ns: node}}

	ctx, cancel := context.WithTimeout(context.Background(), statusTimeout)
	defer cancel()
	status, err := admin.Client{StateDir: options.StateDir}.Status(ctx)
	if err != nil {
		return places, nil //nolint:nilerr // doctor is mostly run before any agent
	}
	for _, f := range status.Functions {
		ns := openFunction(status.CgroupRoot, f)
		if ns == nil {
			continue
		}
		i := slices.IndexFunc(places, func(p place) bool { return p.ns.Inode() == ns.Inode() })
		if i < 0 {
			i, places = len(places), append(places, place{name: "function " + f.Name, ns: ns})
		} else {
			_ = ns.Close()
		}
		for _, reported := range f.Namespaces {
			if reported.Inode == ns.Inode() {
				places[i].trouble = reported.Error
			}
		}
	}
	return places, nil
}

// openNode opens the caller's own namespace or, from a pod, that of the node's first process.
func openNode(options Options) (*netns.Namespace, error) {
	if !options.InPod {
		return netns.OpenOwn()
	}
	root, err := cgroups.Root(options.CgroupRoot)
	if err != nil {
		return nil, err
	}
	pid := firstProcess(root, func(dir string) bool { return strings.Contains(strings.TrimPrefix(dir, root), "kubepods") })
	if pid == 0 {
		return nil, errors.New("none of the node's processes is visible; give the pod hostPID: true")
	}
	return netns.Open(netns.Path(pid))
}

func openFunction(root string, f admin.Function) *netns.Namespace {
	for _, path := range f.Cgroups {
		if ns, err := netns.Open(netns.Path(firstProcess(filepath.Join(root, path), func(string) bool { return false }))); err == nil {
			return ns
		}
	}
	return nil
}

// firstProcess returns the lowest process id in and below a cgroup, or 0.
func firstProcess(top string, skip func(dir string) bool) int {
	first := math.MaxInt
	_ = cgroups.Walk(top, func(dir string, _ uint64) error { // what cannot be read has none to offer
		if skip(dir) {
			return fs.SkipDir
		}
		pids, _ := cgroups.Processes(dir)
		for _, pid := range pids {
			if pid != 0 {
				first = min(first, pid)
			}
		}
		return nil
	})
	if first == math.MaxInt {
		return 0
	}
	return first
}

func describePlaces(places []place, err error) Finding {
	if err != nil {
		return failed(fmt.Errorf("cannot look at the node: %w", err))
	}
	names := []string{fmt.Sprintf("the node's (%d)", places[0].ns.Inode())}
	for _, p := range places[1:] {
		names = append(names, fmt.Sprintf("that of %s (%d)", p.name, p.ns.Inode()))
	}
	return ok("looked at %s", some(names))
}

// survey runs look in each place, and says where each of its results is from.
func survey(places []place, look func() ([]string, error)) (all []string, _ error) {
	var errs []error
	for _, p := range places {
		errs = append(errs, p.ns.Do(func() error {
			found, err := look()
			for _, what := range found {
				all = append(all, p.locate(what))
			}
			return err
		}))
	}
	return all, errors.Join(errs...)
}

// some lists the first few of names.
func some(names []string) string {
	const most = 3
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}
